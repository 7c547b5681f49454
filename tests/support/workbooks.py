"""Builders of small workbooks."""

import io
import struct
import zipfile

import xlsxwriter


def build_workbook(**sheets):
    """Return xlsx bytes with one worksheet per keyword, whose value is the list of rows."""
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "yyyy-mm-dd hh:mm"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return file.getvalue()


def build_ods(*rows):
    """Return a minimal ODS file containing `rows`. None represents a cell covered by a merged range."""

    def format_cell(value):
        """Return the XML element for a cell with `value`."""
        if value is None:
            return "<table:covered-table-cell/>"
        attributes = 'string"' if isinstance(value, str) else f'float" office:value="{value}"'
        return (
            f'<table:table-cell office:value-type="{attributes}><text:p>{value}</text:p></table:table-cell>'
        )

    xmlns = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text", "manifest")
    )
    table = "".join(f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in rows)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", f"<manifest:manifest {xmlns}/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {xmlns}><office:body><office:spreadsheet><table:table table:name="s">'
            f"{table}</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return file.getvalue()


def build_xls(cells, is_1904=False):
    """Return the bytes of a minimal xls file, which uses the 1904 date system if `is_1904`.

    `cells` maps `(row_index, column_index)` to a number and a built-in number format id.
    """

    def pack_record(record_type, layout, *values):
        """Return a BIFF record of `record_type` whose data is `values` in the `struct` format `layout`."""
        return struct.pack(f"<HH{layout}", record_type, struct.calcsize(f"<{layout}"), *values)

    def pack_directory_entry(name, entry_type, child_id, first_sector, size_bytes):
        """Return the 128-byte Compound File Binary directory entry for the stream or storage `name`.

        `entry_type` is 2 for a stream or 5 for the root. `child_id` is the index of its child entry, or -1.
        Its data has `size_bytes` and begins at the sector index `first_sector`.
        """
        fields = (
            name.encode("utf-16-le"),
            2 * len(name) + 2,
            entry_type,
            1,
            -1,
            -1,
            child_id,
            first_sector,
            size_bytes,
        )
        return struct.pack("<64sHBBiii36xiQ", *fields)

    stream = pack_record(0x809, "HH12x", 0x600, 5) + pack_record(0x22, "H", is_1904)
    stream += b"".join(pack_record(0xE0, "HH16x", 0, format_id) for format_id in range(23))
    stream += pack_record(0x85, "I2xBx1s", len(stream) + 17, 1, b"s") + pack_record(0x0A, "")
    stream += pack_record(0x809, "HH12x", 0x600, 16)
    for (row_index, column_index), (value, format_id) in cells.items():
        stream += pack_record(0x203, "HHHd", row_index, column_index, format_id, value)
    stream += pack_record(0x0A, "")
    magic = bytes.fromhex("d0cf11e0a1b11ae1")
    header = struct.pack("<8s16x5H6x10i", magic, 62, 3, 0xFFFE, 9, 6, 0, 1, 1, 0, 4096, -2, 0, -2, 0, 0)
    allocation_table = struct.pack("<10i", -3, -2, *range(3, 10), -2)
    directory = pack_directory_entry("Root Entry", 5, 1, -2, 0) + pack_directory_entry(
        "Workbook", 2, -1, 2, 4096
    )
    sectors = header.ljust(512, b"\xff") + allocation_table.ljust(512, b"\xff") + directory.ljust(512, b"\0")
    return sectors + stream.ljust(4096, b"\0")
