"""Mixed requests to `meetsafe serve`: their statuses, any wrong answers, and its memory."""

import io
import random
import re
import tempfile
from collections import Counter

import httpx
from clients import post, send_all, serving, upload
from PIL import Image
from settings import parser, print_header, print_row, setting

import meetsafe
from meetsafe.data.geometry import to_picture

ROUNDS, DISTINCT = 5, 500


def png(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--requests", type=int, default=10_000)
    arguments = command.parse_args()
    chosen, draw = setting(arguments), random.Random(0)
    guard = meetsafe.fit(chosen.classifier.model, chosen.fitting, verbose=False)
    expected = list(guard.scan(chosen.images[:DISTINCT]))
    files = [png(to_picture(image)) for image in chosen.images[:DISTINCT]]
    huge = png(Image.new("1", (9000, 8000)))

    def request(place: int) -> tuple[bytes, bool]:
        good = upload(str(place), files[place])
        cut = draw.randrange(1, len(good) - 4)
        bad = [
            (post(upload("bytes", draw.randbytes(2000))), False),
            (post(upload("half", files[place][: len(files[place]) // 2])), False),
            (post(draw.randbytes(cut) + b"\r\n--limit--"), False),
            (post(upload("huge", huge)), False),
            (post(good, 10**10), False),
            (post(good[:cut]), False),
            (post(good[:cut], len(good)), True),
        ]
        return (post(good), False) if draw.random() < 0.5 else draw.choice(bad)

    def is_right(place: int, row: dict[str, object]) -> bool:
        own = expected[place]
        same = all(row[key] == own[key] for key in ("label", "flagged"))
        return same and row["file"] == str(place) and abs(row["score"] - own["score"]) < 0.15

    with tempfile.TemporaryDirectory() as folder:
        guard.save(path := f"{folder}/guard")
        with serving(
            "-m", "meetsafe", "serve", path, "--model", arguments.model, "--port=0"
        ) as port:
            print_header("Statuses", "Wrong answers", "Memory")
            for _ in range(ROUNDS):
                places = draw.choices(range(len(files)), k=arguments.requests // ROUNDS)
                answers = send_all(port, map(request, places))
                pairs = zip(places, answers, strict=True)
                wrong = sum(s == 200 and not is_right(p, a["results"][0]) for p, (s, a) in pairs)
                metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
                memory = float(re.search(r"\nprocess_resident_memory_bytes (.*)", metrics)[1])
                statuses = dict(sorted(Counter(status for status, _ in answers).items()))
                print_row(statuses, wrong, f"{memory / 2**20:.0f} MiB")
