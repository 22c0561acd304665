"""Reading hand counts, and assigning them to plots and flights."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from tassel_edge.errors import DatasetError
from tassel_edge.field.plots.reader import ID_COLUMNS, MAX_PLANTS_PER_M2, Plot
from tassel_edge.formatting import format_name_list
from tassel_edge.io.csv_table import CsvRow
from tassel_edge.io.date_parsing import TableDate, is_date, match_flight_dates, parse_dates
from tassel_edge.io.number_parsing import find_ambiguous_separator, is_missing_value, parse_number
from tassel_edge.io.table import Table, is_annotation, is_total_label, match_columns, read_table

HandCounts = dict[tuple[TableDate | None, str], float]  # by date and plot ID
_COUNT_COLUMNS = (
    *("count", "tassels", "tassel_count", "tassel", "tassels_counted", "tassels_per_plot"),
    *("total_tassels", "hand_count", "manual_count", "counts", "count_tassels"),
    *("rispen", "rispenzahl", "anzahl_rispen", "fahnen", "anzahl", "panicules", "panojas"),
    *("espigas", "conteo", "pendões", "contagem", "雄穗数"),
)


def read_hand_counts(path: Path, plots: Sequence[Plot], id_column: str | None = None) -> HandCounts:
    """Return the hand counts in a table. Blank counts, notes and summary rows are skipped.

    Args:
        path: A CSV file or a workbook. Each row has a plot ID, and either a `count` and optionally
            a `date`, or a count in each of several columns that are named by their dates.
        plots: The plots that the IDs refer to.
        id_column: The column with the plot IDs, if there is none named `plot_id`.

    Raises:
        DatasetError: A row is malformed, repeats another row's plot and date, or has an unknown ID.
    """
    id_names = "plot_id", id_column or "plot_id", *ID_COLUMNS
    table = read_table(path, [id_names, _COUNT_COLUMNS])
    id_column = table.require_column(id_names)
    dated_columns = []
    if not match_columns(table.columns, _COUNT_COLUMNS):
        dated_columns = list(filter(is_date, table.columns))
    count_columns = dated_columns or [table.require_column(_COUNT_COLUMNS)]

    entries = _list_counted_cells(table, plots, id_column, count_columns)
    if not entries:
        raise DatasetError(f"no plot has a value in the column {count_columns[0]}.", path=path)
    if dated_columns:
        count_dates = parse_dates([(row, column) for row, column, _ in entries])
    else:
        count_dates = table.parse_dates([row for row, _, _ in entries])

    hand_counts = HandCounts()
    for (row, column, plot), count_date in zip(entries, count_dates, strict=True):
        if (count_date, plot.id) in hand_counts:
            raise _create_duplicate_error(row, plot.id)
        count = row.get_count(column)
        if find_ambiguous_separator(row.cells[column]) and count > MAX_PLANTS_PER_M2 * plot.area_m2:
            raise row.create_error(
                f"{column} is '{row.cells[column]}', and {count} tassels are too many for a plot "
                f"of {plot.area_m2:.3g} square meters. Write an integer without separators."
            )
        hand_counts[count_date, plot.id] = count
    return hand_counts


def group_hand_counts(
    hand_counts: HandCounts, survey_dates: Sequence[date | None]
) -> tuple[dict[date | None, dict[str, float]], list[str]]:
    """Return the counts by survey date and plot ID, and the dates that match no survey.

    An undated count belongs to the last of `survey_dates`, unless a dated count overrides it.

    Raises:
        DatasetError: A date matches several surveys, or a plot has two counts for one survey.
    """
    count_dates = dict.fromkeys(count_date for count_date, _ in hand_counts if count_date)
    matched_dates = match_flight_dates(count_dates, list(filter(None, survey_dates)))
    counts_by_date: dict[date | None, dict[str, float]] = {day: {} for day in survey_dates}
    for (count_date, plot_id), count in hand_counts.items():
        if count_date and count_date in matched_dates:
            counts = counts_by_date[matched_dates[count_date]]
            if plot_id in counts:
                raise _create_duplicate_error(count_date.row, plot_id)
            counts[plot_id] = count
    for (count_date, plot_id), count in hand_counts.items():
        if count_date is None:
            counts_by_date[survey_dates[-1]].setdefault(plot_id, count)
    return counts_by_date, [cell.text for cell in count_dates if cell not in matched_dates]


def _list_counted_cells(
    table: Table, plots: Sequence[Plot], id_column: str, count_columns: Sequence[str]
) -> list[tuple[CsvRow, str, Plot]]:
    """Return the row, the column and the plot of each count that is not missing."""
    plots_by_id = {plot.id: plot for plot in plots}
    plots_by_key = defaultdict(list)
    for plot in plots:
        plots_by_key[_normalize_plot_id(plot.id)].append(plot)

    entries: list[tuple[CsvRow, str, Plot]] = []
    for row in table.rows:
        columns = [column for column in count_columns if not is_missing_value(row.cells[column])]
        plot_id = row.cells[id_column]
        matches = plots_by_key[_normalize_plot_id(plot_id)]
        if plot_id in plots_by_id:
            matches = [plots_by_id[plot_id]]
        if not columns:
            continue
        # A total row can have no label, or a sum in the ID column too.
        can_be_total = not plot_id or any(map(is_total_label, row.cells.values()))
        if row is table.rows[-1] and can_be_total and _is_sum(row, columns[0], entries):
            continue
        if len(matches) == 1:
            entries += [(row, column, matches[0]) for column in columns]
        elif not is_annotation(row, id_column):
            raise row.create_error(
                f"no plot has the plot_id '{plot_id[:60]}'. The plots are "
                f"{format_name_list([plot.id for plot in matches or plots], 5)}."
            )
    return entries


def _is_sum(row: CsvRow, column: str, entries: Sequence[tuple[CsvRow, str, Plot]]) -> bool:
    """Return whether a cell is the sum of the `entries` above it."""
    counts = [entry_row.get_count(column) for entry_row, name, _ in entries if name == column]
    return parse_number(row.cells[column], is_grouped=True) == sum(counts)


def _normalize_plot_id(plot_id: str) -> str:
    """Remove differences of case and spacing, and those from a spreadsheet's number format."""
    text = " ".join(unicodedata.normalize("NFKC", plot_id).casefold().split())
    match = re.fullmatch(r"(\d+)([.,]0)?", text)
    return match[1].lstrip("0") or "0" if match else text


def _create_duplicate_error(row: CsvRow, plot_id: str) -> DatasetError:
    return row.create_error(
        f"plot {plot_id} has two counts for the same date. Keep one, or add a date column."
    )
