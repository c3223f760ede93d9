"""Self-contained HTML pages: one file, with its pictures inside and everything escaped."""

import base64
import io
import mimetypes
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from robostage.core.errors import import_extra
from robostage.core.files import write_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def render_page(path: str | Path, package: str, template: str, *, title: str, **context: Any) -> None:
    """Render `template`, from the `templates` folder of `package`, to `path`.

    The template extends "base.html" and fills its `content` block, and `style` if it needs more.
    """
    jinja2 = import_extra("jinja2", "core[report]", "Writing a report")
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader("robostage.core")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    write_text(path, environment.get_template(template).render(title=title, **context))


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def figure_uri(figure: "Figure", *, dpi: int = 130) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, bbox_inches="tight")
    return data_uri("image/png", buffer.getvalue())


def image_uri(pixels: np.ndarray) -> str:
    """A uint8 RGB picture, as a JPEG."""
    buffer = io.BytesIO()
    image = import_extra("PIL.Image", "core[report]", "Writing a report").fromarray(pixels)
    image.save(buffer, "JPEG", quality=88)
    return data_uri("image/jpeg", buffer.getvalue())


def file_uri(path: str | Path) -> str:
    return data_uri(mimetypes.guess_type(Path(path).name)[0] or "application/octet-stream", Path(path).read_bytes())
