"""Reads Common Crawl's WET files."""

from collections.abc import Iterator

from data_prep.errors import InputError
from data_prep.readers import text
from data_prep.readers.base import NoTextError, Reading, Record, Stream


def read(stream: Stream, reading: Reading) -> Iterator[Record]:
    from warcio.archiveiterator import ArchiveIterator
    from warcio.exceptions import ArchiveLoadFailed

    number = 0
    limit = reading.data.max_record_chars
    records = ArchiveIterator(stream, no_record_parse=True)
    try:
        for number, record in enumerate(records, 1):
            where = f"{reading.url}, record {number}"
            if record.rec_type == "response":
                raise NoTextError(f"{where} is a web page, not its text. Use the WET files.")
            if record.length is None or record.rec_headers.get_header("Content-Length") is None:
                raise InputError(f"{where} is cut off or damaged: it has no length")
            if record.rec_type == "conversion" and record.length > 4 * limit:
                yield Record(number, "", text.too_large(limit), "record")
            elif record.rec_type == "conversion":
                content = record.raw_stream.read()
                records.read_to_end()
                if len(content) != record.length or records.err_count:
                    raise InputError(f"{where} is cut off, or is not as long as it says")
                found = content.decode(errors="surrogateescape").replace("\r\n", "\n")
                problem = text.undecodable(found.replace("\0", ""), "utf-8")
                yield Record(number, found, problem, "record")
    except ArchiveLoadFailed:
        raise InputError(f"{reading.url} is damaged after record {number}") from None
