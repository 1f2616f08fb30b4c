"""The web application: the public routes, the page, and the review's routes if there is a folder."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

import modcap
from modcap.data.images.formats import MAX_PIXELS
from modcap.inference.types import Caption
from modcap.report.gallery import caption_words, data_url
from modcap.serve.access import CHAT_PATH, MAX_UPLOAD_BYTES, Access, Limits, refusal
from modcap.serve.chat import chat_routes
from modcap.serve.review.pictures import as_jpeg
from modcap.serve.review.review import Review
from modcap.serve.review.routes import review_routes
from modcap.serve.review.store import ConflictError
from modcap.serve.settings import Settings, model_name, without_paths
from modcap.serve.uploads import MAX_FILES, MAX_REQUESTS, Failure, Uploads
from modcap.utils.console import log

_PAGE, _REPORT = Path(__file__).parent / "page", Path(modcap.__file__).parent / "report"
_FILES = {path.name: path for path in [*_PAGE.iterdir(), _REPORT / "shared.css", _REPORT / "attention.js"]}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_FILE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src 'self' data:", "Cache-Control": "no-cache"}


class Entry(BaseModel):
    """One image's result: its caption and confidence, or else an error."""

    image: str = Field(description="The file's name, as it was sent.")
    caption: str | None = None
    confidence: float | None = Field(None, description="From 0 to 1. It is not calibrated.")
    warnings: list[str] | None = Field(None, description="Only if there are any, as for a blank image.")
    error: str | None = None


class Captions(BaseModel):
    captions: list[Entry] = Field(description="In the order of the files.")


_IMAGES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FORM = {"schema": {"type": "object", "required": ["image"], "properties": {"image": _IMAGES}}}
_REFUSALS: dict[int | str, dict[str, Any]] = {
    401: {"description": "The server has a token. Send it as `Authorization: Bearer TOKEN`."},
    413: {
        "description": f"Over {MAX_UPLOAD_BYTES >> 20} MB or {MAX_FILES} images in the request, "
        f"or over {MAX_PIXELS:,} pixels in its image."
    },
    422: {"description": "No image could be captioned. `detail` says why."},
    429: {"description": f"{MAX_REQUESTS} requests are in hand. Try again after `Retry-After` seconds."},
}


def create_app(settings: Settings, uploads: Uploads | None, review: Review | None, token: str | None) -> FastAPI:
    # `Access` checks the token. This only gives /docs its Authorize button.
    bearer = [Depends(HTTPBearer(scheme_name="Token", auto_error=False))] if token else []
    app = FastAPIOffline(title="modcap", version=modcap.__version__, redoc_url=None, dependencies=bearer)
    app.add_middleware(Limits, upload_paths=("/v1/captions", CHAT_PATH, "/api/look"))
    app.add_middleware(Access, token=token)  # The last to be added sees a request first.

    @app.exception_handler(modcap.ModcapError)
    def explain(request: Request, error: modcap.ModcapError) -> Response:
        log(f"error: {error}")
        return refusal(request.url.path, 500, without_paths(str(error), settings))

    @app.exception_handler(ConflictError)
    def report_conflict(request: Request, error: ConflictError) -> Response:
        return refusal(request.url.path, 409, str(error))

    @app.exception_handler(HTTPException)
    def refuse(request: Request, error: HTTPException) -> Response:
        return refusal(request.url.path, error.status_code, error.detail, error.headers)

    @app.get("/healthz", summary="Answer once the model is loaded")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/api/about", include_in_schema=False)
    def about() -> dict[str, Any]:
        return {"model": settings.model and model_name(settings.model), "collection": review and review.about()}

    @app.get("/", include_in_schema=False)
    def page() -> Response:
        return page_file("index.html")

    @app.get("/page/{name}", include_in_schema=False)
    def page_file(name: str) -> Response:
        if name not in _FILES:
            raise HTTPException(404)
        return FileResponse(_FILES[name], media_type=_TYPES.get(_FILES[name].suffix), headers=_FILE_HEADERS)

    if uploads and settings.model:
        app.include_router(_upload_routes(uploads))
        app.include_router(chat_routes(uploads, model_name(settings.model)))
    if review:
        app.include_router(review_routes(review, is_shared=token is not None), prefix="/api", include_in_schema=False)
    return app


def _upload_routes(uploads: Uploads) -> APIRouter:
    router = APIRouter()

    # The route reads its own form, as FastAPI would read all of it before the queue could refuse it.
    @router.post(
        "/v1/captions",
        summary="Caption images",
        response_model=Captions,
        responses=_REFUSALS,
        openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": _FORM}}},
    )
    async def caption(request: Request) -> Response:
        """A broken file among good ones has `error` in place of its caption."""
        results = await uploads.caption(request)
        entries = [_entry(name, result) for name, result in results]
        failures = [(name, result) for name, result in results if isinstance(result, Failure)]
        if len(failures) < len(results):
            return JSONResponse({"captions": entries})
        name, first = failures[0]
        return JSONResponse({"detail": f"{name}: {first.reason}", "captions": entries}, first.status)

    @router.post("/api/look", include_in_schema=False)
    async def look(request: Request) -> dict[str, Any]:
        (name, result), *_ = await uploads.caption(request, in_detail=True)
        if isinstance(result, Failure):
            raise HTTPException(result.status, f"{name}: {result.reason}")
        assert result.preview is not None
        return {
            "words": [word._asdict() for word in caption_words(result)],
            "alternatives": [other.text for other in result.alternatives],
            "unfamiliar": result.unfamiliar,
            "warnings": result.warnings,
            "preview": data_url(await run_in_threadpool(as_jpeg, result.preview), "jpeg"),
        }

    return router


def _entry(name: str, result: Caption | Failure) -> dict[str, Any]:
    if isinstance(result, Failure):
        return {"image": name, "error": result.reason}
    entry = {"image": name, "caption": result.text, "confidence": result.confidence and round(result.confidence, 4)}
    return entry | ({"warnings": [f"the image {warning}" for warning in result.warnings]} if result.warnings else {})
