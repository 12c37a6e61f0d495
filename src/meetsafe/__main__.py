from meetsafe.cli import main

main(prog_name="meetsafe")
