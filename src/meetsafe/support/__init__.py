"""What every other package uses: feedback, seeding, registries and storage."""
