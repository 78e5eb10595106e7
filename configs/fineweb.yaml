# llama-135m on a web crawl, cleaned with FineWeb's rules (Penedo et al., 2024).
# For its URL filter, put {name: url_blocklist, file: FILE} first among the filters.
extends: llama-135m
data:
  languages: [en]
  filters:
    - gopher_repetition
    - gopher_quality
    - {name: c4, ended_lines: false}
    - fineweb
    - mask_addresses
  dedup: near
  on_error: skip
