"""The review page's own routes. They are internal, and name an image by its id alone."""

import tempfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, HTTPException
from fastapi import Query as Parameter
from fastapi.responses import FileResponse, JSONResponse, Response
from pydantic import BaseModel, Field
from starlette.background import BackgroundTask

from modcap.errors import DataError, MissingExtraError, ModcapError, require
from modcap.inference.writers.base import output_endings
from modcap.serve.review.bulk import Edit
from modcap.serve.review.export import formats, next_commands, training_file, write_captions, write_training_set
from modcap.serve.review.items import CaptionError, Item, tidied
from modcap.serve.review.pictures import as_jpeg
from modcap.serve.review.review import Query, Review, Shown
from modcap.serve.review.saving import CaptionFiles
from modcap.serve.review.sources import Form
from modcap.serve.review.store import Change, ConflictError
from modcap.utils.console import printable
from modcap.utils.files import digest

_SIDES = {"small": 480, "large": 1600}
_KEEP = {"Cache-Control": "private, max-age=31536000, immutable"}  # A picture's address changes with its content.
_LISTED = 50  # Of the files, conflicts or problems of a save.
# The attributes of an item that the page gets as they are.
_PLAIN_FIELDS = (
    *("id", "file", "window", "captions", "origin", "caption", "confidence", "unfamiliar", "alternatives"),
    *("own", "is_checked", "is_conflict", "revision", "earlier", "given_version"),
)

Number = Annotated[int, Field(ge=0, lt=2**63)]
Text = Annotated[str, Parameter(max_length=2000)]
Token = Annotated[str, Body(embed=True)]


class Check(BaseModel):
    """An item's new captions, or none to take its check back; or else the number of a change to ``undo``.

    ``revision`` and ``given_version`` are the item's, as the page last showed it.
    """

    captions: list[str] | None = None
    undo: Number | None = None
    revision: Number
    given_version: str | None = None


def _query(
    show: Shown = "all",
    scene: Number | None = None,
    words: Text = "",
    meaning: Text = "",
    order: Literal["worth", "name"] = "name",
) -> Query:
    return Query(show, scene, words, meaning, order)


Search = Annotated[Query, Depends(_query)]


def review_routes(review: Review, is_shared: bool) -> APIRouter:
    """Make the routes. If other machines may connect (``is_shared``), nobody is told where the folder lies."""
    router = APIRouter()
    for routes in (_listing, _changing, _pictures, _saving):
        routes(router, review)
    _exporting(router, review, is_shared)
    return router


def _item_of(review: Review, id: int) -> Item:
    if not (item := review.scanner.current(id)):
        raise HTTPException(404, "this picture is no longer in the folder: its file has changed or gone.")
    return item


def _shown(review: Review, item: Item) -> dict[str, Any]:
    """Give an item as the page takes it."""
    return {name: getattr(item, name) for name in _PLAIN_FIELDS} | {
        "name": printable(item.name),
        "error": review.for_page(item.error),
        "given": item.given.captions,
        "source": item.given.source,
        "source_error": review.for_page(item.given.error),
        "feature": review.parts.label(item),
        "is_xmp": _is_xmp(review, item),
        "suggestion": item.suggestion and item.suggestion.text,
        "version": digest([item.fingerprint, item.window, item.polygon, review.look]),
    }


def _is_xmp(review: Review, item: Item) -> bool:
    return review.files is not None and review.files.source.is_xmp(item.given)


def _listing(router: APIRouter, review: Review) -> None:
    @router.get("/progress")
    def progress() -> dict[str, Any]:
        return review.progress()

    @router.get("/find")
    def find(query: Search) -> Response:
        return JSONResponse(review.find(query))

    @router.get("/to-check")
    def to_check() -> Response:
        """List the items that are not checked, less those that have failed."""
        return JSONResponse(list(set(review.store.ids("unchecked")) - set(review.store.ids("failed"))))

    @router.get("/items")
    def items(id: Annotated[list[Number], Parameter(max_length=200)]) -> Response:
        review.learner.suggest(id)
        return JSONResponse([_shown(review, item) for item in review.store.items(id)])

    @router.get("/items/{id}/history")
    def history(id: Number) -> Response:
        return JSONResponse(review.store.history(id))

    @router.post("/meaning")
    def prepare_meaning() -> None:
        review.semantic_search.start()

    @router.put("/learning")
    def switch_learning(is_on: Annotated[bool, Body(embed=True)]) -> None:
        review.learner.switch(is_on)


def _changing(router: APIRouter, review: Review) -> None:
    def change_of(item: Item, check: Check) -> Change:
        captions = [] if check.captions is None else tidied(check.captions, item)
        if len(captions) > 1 and _is_xmp(review, item):
            raise CaptionError("XMP holds one description. Join these captions.")
        has_seen_file = check.given_version in (item.given_version, None)
        if captions and not has_seen_file:
            raise ConflictError("its file was edited elsewhere.")
        return Change(item.id, captions, bool(captions), check.revision, item.given.captions if has_seen_file else None)

    @router.put("/items/{id}")
    def check(id: Number, check: Check) -> Response:
        item = _item_of(review, id)
        try:
            if check.undo is None:
                item = review.store.change(change_of(item, check))
            else:
                item = review.store.undo(id, check.undo, check.revision)
        except CaptionError as error:
            raise HTTPException(422, printable(str(error))) from error
        except ConflictError as error:
            return JSONResponse({"detail": str(error), "item": _shown(review, _item_of(review, id))}, 409)
        warning = review.why_untrainable(item) if item.is_checked else None
        review.learner.update()
        return JSONResponse(_shown(review, item) | {"warning": warning})

    @router.post("/bulk/preview")
    def preview(
        query: Search, edit: Annotated[Edit, Body()], first: Annotated[Number | None, Body()] = None
    ) -> Response:
        """Preview an edit of all that the search finds, or of the ``first`` so many."""
        items = review.current(review.find(query)[:first])
        return JSONResponse(review.bulk.preview(edit, items) | {"found": len(items)})

    @router.post("/bulk")
    def apply(token: Token) -> dict[str, int]:
        return review.bulk.apply(token)

    @router.post("/bulk/{batch}/undo")
    def undo_many(batch: Number) -> dict[str, int]:
        return dict(zip(("changed", "left"), review.store.undo_many(batch), strict=True))


def _pictures(router: APIRouter, review: Review) -> None:
    def tiles_of(scene: int) -> list[int]:
        if not (ids := review.store.ids(file=scene)):
            raise HTTPException(404, "this scene is not in the collection. Reload the page.")
        return ids

    def jpeg(read: Callable[[], bytes], headers: dict[str, str]) -> Response:
        try:
            return Response(read(), media_type="image/jpeg", headers=headers)
        except ModcapError as error:
            raise HTTPException(422, review.for_page(str(error))) from error

    @router.get("/items/{id}/picture")
    def picture(id: Number, size: Literal["small", "large"] = "small") -> Response:
        def read() -> bytes:
            try:
                return as_jpeg(review.pictures.shown(item, _SIDES[size]))
            except DataError:
                review.why_unreadable(item)
                raise

        item = _item_of(review, id)
        return jpeg(read, _KEEP)

    @router.get("/scenes/{id}")
    def scene(id: Number) -> Response:
        """Give each tile's id, window, first caption, whether it is checked, and the outline that is its alone."""
        first = _item_of(review, (ids := tiles_of(id))[0])
        tiles = [item for item in review.store.each(ids) if item.window]
        rows = [
            [tile.id, tile.window, next(iter(tile.captions), None), tile.is_checked, outline]
            for tile, outline in zip(tiles, review.parts.outlines(tiles), strict=True)
        ]
        version = digest([first.fingerprint, review.look])
        return JSONResponse({"size": review.pictures.size(first), "version": version, "tiles": rows})

    @lru_cache(maxsize=32)
    def drawn_overview(scene: int) -> bytes:
        return as_jpeg(review.pictures.overview(_item_of(review, tiles_of(scene)[0]), _SIDES["large"]))

    @router.get("/scenes/{id}/overview")
    def overview(id: Number) -> Response:
        return jpeg(lambda: drawn_overview(id), {})


def _saving(router: APIRouter, review: Review) -> None:
    def files() -> CaptionFiles:
        if not review.files:
            raise HTTPException(404, "tiles have no files of their own. Choose Export.")
        review.scanner.scan()
        return review.files

    @router.post("/files/read")
    def read_soon() -> None:
        review.read_files_soon()

    @router.get("/files/plan")
    def plan(form: Form | None = None) -> Response:
        """Say what saving would write, and what it would leave alone."""
        with (own := files()).plan(form) as plan:
            answer = {
                "token": plan.token,
                "form": plan.form,
                "forms": own.source.forms(),
                "files": len(plan.writes),
                "new": sum(write.is_new for write in plan.writes),
                "items": sum(len(write.items) for write in plan.writes),
                "names": [write.name for write in plan.writes[:_LISTED]],
                "conflict_count": len(plan.conflicts),
                "conflicts": [_shown(review, item) for item in plan.conflicts[:_LISTED]],
                "problem_count": len(plan.problems),
                "problems": list(map(review.for_page, plan.problems[:_LISTED])),
            }
        return JSONResponse(answer)

    @router.post("/files")
    def save(form: Annotated[Form, Body()], token: Token) -> dict[str, Any]:
        written, failures = files().save(form, token)
        review.scanner.scan()  # Images whose descriptions are inside them have new stamps.
        return {"written": written, "failed": len(failures), "failures": list(map(review.for_page, failures[:_LISTED]))}


def _exporting(router: APIRouter, review: Review, is_shared: bool) -> None:
    def download(name: str, write: Callable[[Path], tuple[str, dict[str, str]] | None]) -> Response:
        """Write a file whole and only then send it, so that a failure is never taken for a short file.

        ``write`` may give another name for the download, and headers.
        """
        folder = tempfile.TemporaryDirectory()
        try:
            name, headers = write(path := Path(folder.name, name)) or (name, {})
        except ModcapError as error:
            folder.cleanup()
            raise HTTPException(422, review.for_page(str(error))) from error
        return FileResponse(path, filename=name, headers=headers, background=BackgroundTask(folder.cleanup))

    @router.get("/formats")
    def usable_formats() -> dict[str, str | None]:
        names = dict.fromkeys(location.name for location in review.store.locations())
        return formats([review.folder / name for name in names])

    @router.get("/coverage")
    def coverage() -> dict[str, int]:
        """Count the items that an export would have, suggestions included."""
        counts = review.progress()
        suggested = sum(bool(item.captions) for item in review.current(review.store.ids("uncaptioned")))
        captioned = counts["all"] - counts["uncaptioned"] + suggested
        return {"all": counts["all"], "captioned": captioned, "waiting": counts["waiting"]}

    @router.get("/export")
    def export(format: str, unfinished: bool = False) -> Response:
        """Send the captions as a file. While captioning goes on, that needs ``unfinished``."""
        if f".{format}" not in output_endings():
            raise HTTPException(422, f"the format must be one of {', '.join(output_endings())}, without its dot.")
        review.look_again()
        items = review.current(review.store.ids())
        captioned = [item for item in items if item.captions]
        if not captioned:
            raise HTTPException(422, "nothing has a caption yet.")
        if review.store.model and not unfinished and any(not (item.captions or item.error) for item in items):
            raise HTTPException(409, f"only {len(captioned):,} of {len(items):,} have a caption so far.")

        def write(path: Path) -> tuple[str, dict[str, str]]:
            written = write_captions(path, captioned, review.pictures, review.parts)
            # A file that lacks some items says so in its name.
            name = "captions" if written == len(items) else f"captions-{written}-of-{len(items)}"
            return f"{name}.{format}", {"X-Without-Place": str(len(captioned) - written)}

        return download(f"captions.{format}", write)

    @router.get("/training")
    def training() -> dict[str, Any]:
        items, left_out = review.training_set()
        file = training_file(items, review.parts.is_cut)
        lines, note = next_commands(review.settings, review.config, file, hide_paths=is_shared)
        try:
            require("hf", "Training this model")
        except MissingExtraError as error:
            note = f"{note} {error}".strip()
        return {"checked": len(items), "left_out": left_out, "file": file, "commands": lines, "note": note}

    @router.get("/training/file")
    def training_set() -> Response:
        if not (items := review.training_set()[0]):
            raise HTTPException(422, "no caption is checked yet.")
        name = training_file(items, review.parts.is_cut)
        return download(name, lambda path: write_training_set(path, items, review.pictures))
