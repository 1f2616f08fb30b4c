"""The review page's own routes. They are internal, and name an image by its id alone."""

import tempfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import FileResponse, JSONResponse, Response
from pydantic import BaseModel, Field
from starlette.background import BackgroundTask

from modcap.errors import ModcapError
from modcap.inference.writers.base import output_endings
from modcap.serve.review.export import next_commands, training_file, write_captions, write_training_set
from modcap.serve.review.pictures import as_jpeg
from modcap.serve.review.review import Review
from modcap.serve.review.store import ConflictError, Item
from modcap.utils.console import printable
from modcap.utils.files import digest

MAX_CAPTION = 2000  # Characters.
_SIDES = {"small": 480, "large": 1600}
_KEEP = {"Cache-Control": "private, max-age=31536000, immutable"}  # A picture's address changes with its content.

Number = Annotated[int, Field(ge=0, lt=2**63)]
Text = Annotated[str, Query(max_length=MAX_CAPTION)]


class Change(BaseModel):
    """A caption, or ``None`` to take the check back; and the item's revision as the page last saw it."""

    caption: str | None
    revision: Number


def review_routes(review: Review, is_shared: bool) -> APIRouter:
    """Make the routes. If other machines may connect (``is_shared``), nobody is told where the folder lies."""
    router, store = APIRouter(), review.store

    def item_of(id: int) -> Item:
        if not (item := review.scanner.current(id)):
            raise HTTPException(404, "this picture is no longer in the folder: its file has changed or gone.")
        return item

    def first_tile(scene: int) -> Item:
        if not (ids := store.ids(file=scene)):
            raise HTTPException(404, "this scene is not in the collection. Reload the page.")
        return item_of(ids[0])

    def shown(item: Item) -> dict[str, Any]:
        fields = item._asdict() | {"name": printable(item.name), "error": review.for_page(item.error)}
        del fields["stamp"]
        fields["version"] = digest([fields.pop("fingerprint"), item.window, review.look])
        return fields

    def checked_now() -> list[Item]:
        review.scanner.scan()
        return store.items(store.ids("checked"))

    def jpeg(read: Callable[[], bytes], headers: dict[str, str]) -> Response:
        try:
            return Response(read(), media_type="image/jpeg", headers=headers)
        except ModcapError as error:
            raise HTTPException(422, review.for_page(str(error))) from error

    def download(name: str, write: Callable[[Path], None]) -> Response:
        """Write a file whole and only then send it, so that a failure is never taken for a short file."""
        folder = tempfile.TemporaryDirectory()
        try:
            write(path := Path(folder.name, name))
        except ModcapError as error:
            folder.cleanup()
            raise HTTPException(422, review.for_page(str(error))) from error
        return FileResponse(path, filename=name, background=BackgroundTask(folder.cleanup))

    @router.get("/progress")
    def progress() -> dict[str, Any]:
        return review.progress()

    @router.get("/find")
    def find(
        show: Literal["all", "unchecked", "checked", "changed", "failed"] = "all",
        scene: Number | None = None,
        words: Text = "",
        meaning: Text = "",
        order: Literal["worth", "name"] = "name",
    ) -> Response:
        return JSONResponse(review.find(show, scene, words, meaning, order))

    @router.get("/items")
    def items(id: Annotated[list[Number], Query(max_length=200)]) -> Response:
        return JSONResponse(list(map(shown, store.items(id))))

    @router.put("/items/{id}")
    def check(id: Number, change: Change) -> Response:
        item_of(id)
        caption = None if change.caption is None else printable(" ".join(change.caption.split()))
        if caption is not None and not 0 < len(caption) <= MAX_CAPTION:
            raise HTTPException(422, f"a caption has from 1 to {MAX_CAPTION:,} characters.")
        try:
            return JSONResponse(shown(store.check(id, caption, change.revision)))
        except ConflictError as error:
            return JSONResponse({"detail": str(error), "item": shown(item_of(id))}, 409)

    @router.get("/items/{id}/history")
    def history(id: Number) -> Response:
        return JSONResponse(store.history(id))

    @router.get("/items/{id}/picture")
    def picture(id: Number, size: Literal["small", "large"] = "small") -> Response:
        item = item_of(id)
        return jpeg(lambda: as_jpeg(review.pictures.picture(item, _SIDES[size])), _KEEP)

    @router.get("/scenes/{id}")
    def scene(id: Number) -> Response:
        tiles = (item for item in store.each(store.ids(file=id)) if item.window)
        rows = [[tile.id, tile.window, tile.checked or tile.caption, tile.checked is not None] for tile in tiles]
        return JSONResponse({"size": review.pictures.size(first_tile(id)), "tiles": rows})

    @lru_cache(maxsize=32)
    def drawn_overview(scene: int) -> bytes:
        return as_jpeg(review.pictures.overview(first_tile(scene), _SIDES["large"]))

    @router.get("/scenes/{id}/overview")
    def overview(id: Number) -> Response:
        return jpeg(lambda: drawn_overview(id), {})

    @router.post("/meaning")
    def prepare_meaning() -> None:
        review.semantic_search.start()

    @router.get("/export")
    def export(format: str, unfinished: bool = False) -> Response:
        """Send the captions as a file. While captioning goes on, that needs ``unfinished``."""
        if f".{format}" not in output_endings():
            raise HTTPException(422, f"the format must be one of {', '.join(output_endings())}, without its dot.")
        review.scanner.scan()
        items = list(store.each(store.ids()))
        captioned = [item for item in items if item.checked or item.caption is not None]
        failed = sum(1 for item in items if item.error and not item.checked)
        if not captioned:
            raise HTTPException(422, "nothing has a caption yet.")
        if len(captioned) + failed < len(items) and not unfinished:
            raise HTTPException(409, f"only {len(captioned):,} of {len(items):,} have a caption so far.")
        # A file that lacks some items says so in its name.
        name = "captions" if len(captioned) == len(items) else f"captions-{len(captioned)}-of-{len(items)}"
        return download(f"{name}.{format}", lambda path: write_captions(path, captioned, review.pictures))

    @router.get("/training")
    def training() -> dict[str, Any]:
        checked = checked_now()
        file = training_file(checked, bool(review.settings.tile))
        commands = next_commands(review.settings, review.config, file, hide_paths=is_shared)
        return {"checked": len(checked), "file": file, "commands": commands.lines, "note": commands.note}

    @router.get("/formats")
    def formats() -> list[str]:
        return [ending.removeprefix(".") for ending in output_endings()]

    @router.get("/training/file")
    def training_set() -> Response:
        if not (checked := checked_now()):
            raise HTTPException(422, "no caption is checked yet.")
        name = training_file(checked, bool(review.settings.tile))
        return download(name, lambda path: write_training_set(path, checked, review.pictures))

    return router
