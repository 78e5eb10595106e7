"""Reads a crawl: the pages in WARC files, and their text in Common Crawl's WET files."""

import io
import zlib
from collections.abc import Iterator
from typing import Any

from data_prep.errors import InputError
from data_prep.readers import html, text
from data_prep.readers.base import Reading, Record, Stream

_HTML = ("text/html", "application/xhtml+xml")


def read(stream: Stream, reading: Reading) -> Iterator[Record]:
    from warcio.archiveiterator import ArchiveIterator
    from warcio.exceptions import ArchiveLoadFailed

    number = 0
    limit = reading.data.max_record_chars
    records = ArchiveIterator(stream, no_record_parse=True)
    try:
        for number, record in enumerate(records, 1):
            where, header = f"{reading.url}, record {number}", record.rec_headers.get_header
            if record.length is None or header("Content-Length") is None:
                raise InputError(f"{where} is cut off or damaged: it has no length")
            if record.rec_type not in ("conversion", "response"):
                continue
            language = header("WARC-Identified-Content-Language", "").partition(",")[0]
            url = header("WARC-Target-URI", "").strip("<>")
            blank = Record(number, "", unit="record", url=url or None, language=language or None)
            if record.rec_type == "conversion" and record.length > 4 * limit:
                yield blank._replace(problem=text.too_large(limit))
                continue
            content = record.raw_stream.read(4 * limit)
            records.read_to_end()
            if len(content) != min(record.length, 4 * limit) or records.err_count:
                raise InputError(f"{where} is cut off, or is not as long as it says")
            if record.rec_type == "conversion":
                found = content.decode(errors="surrogateescape").replace("\r\n", "\n")
                problem = text.undecodable(found.replace("\0", ""), "utf-8")
                yield blank._replace(text=found, problem=problem)
                continue
            reading.found["format"] = "warc"
            page = _page(content, limit)
            if page is None:
                reading.leave_out(url or f"record {number}")
            else:
                yield blank._replace(text=page)
    except ArchiveLoadFailed:
        raise InputError(f"{reading.url} is damaged after record {number}") from None


def _page(response: bytes, limit: int) -> str | None:
    """The main text of an HTTP response, or None unless that is a page which was served.

    A crawl holds whatever servers have sent, so a broken response is no fault of the file's.
    """
    from warcio.recordloader import ArcWarcRecord
    from warcio.statusandheaders import StatusAndHeadersParser

    if not response.startswith(b"HTTP/"):
        return None
    body = io.BytesIO(response)
    headers: Any = StatusAndHeadersParser([], verify=False).parse(body)
    content_type = headers.get_header("Content-Type", "text/html")
    if headers.get_statuscode() != "200" or not content_type.lower().startswith(_HTML):
        return None
    record = ArcWarcRecord("warc", "response", None, body, headers, None, None)
    try:
        page = record.content_stream().read(limit)
    except zlib.error:
        return None
    return html.main_text(page, content_type)
