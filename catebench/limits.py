"""Input size limits. Each is checked before the work that it bounds."""

MAX_ROWS = 10_000_000
MAX_COLUMNS = 10_000
MAX_TABLE_VALUES = 500_000_000  # rows x columns: 4 GB as floats
MAX_CATEGORIES = 1_000  # in one text column
MAX_LINE_LENGTH = 1_000_000  # characters on one line of a text file
MAX_WORKBOOK_BYTES = 500_000_000  # an Excel file, unzipped
MAX_HEADER_ROW = 100  # rows searched for the header
MAX_AXIS_VALUES = 100_000
MAX_OPTIONS = 20_000  # scenarios, candidates or selectors, each
MAX_CELLS = 100_000_000  # trials x candidates x selectors
MAX_YAML_BYTES = 1_000_000
MAX_YAML_DEPTH = 20
MAX_YAML_NODES = 200_000  # with aliases expanded
MAX_REFERENCES = 16  # ${} in one cell of a sweep, since nested references grow exponentially
