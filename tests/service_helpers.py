import io

import torch
from fastapi.testclient import TestClient
from helpers import picture
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from meetsafe.service.app import create_app


def noised(images):
    """Images with so much noise that the guard flags every one."""
    noise = torch.rand(images.shape, generator=torch.Generator().manual_seed(0))
    return (255 * (0.8 * images + 0.2 * noise)).round() / 255


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def png(image):
    (image if isinstance(image, Image.Image) else picture(image)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def animation(frames, form="GIF"):
    first, *others = (each if isinstance(each, Image.Image) else picture(each) for each in frames)
    first.save(file := io.BytesIO(), form, append_images=others)
    return file.getvalue()


def scan(client, *contents, field="image", route="/v1/scan", **options):
    files = [(field, (f"{place}.png", content)) for place, content in enumerate(contents)]
    return client.post(route, files=files, **options)


def client_of(guard, **options):
    return TestClient(create_app(guard, **options), base_url="http://localhost")


def metrics(client, **options):
    families = text_string_to_metric_families(client.get("/metrics", **options).text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
