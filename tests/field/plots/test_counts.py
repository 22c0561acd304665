import json

import pytest
import shapely

from simulators.flights import ORIGIN_LAT_DEG, ORIGIN_LON_DEG
from tassel_edge.field import count_field

GSD_M = 0.17 / 31


def test_uncovered_plot_has_null_count_not_zero(
    render_crop_rows, write_mosaic, write_plots, read_csv_rows, tmp_path
):
    plots = write_plots(((0.2, 0.2, 2, 3), {}), ((4.58, 0.2, 8.58, 3), {}), ((20, 0, 22, 3), {}))

    count_field(write_mosaic(render_crop_rows((5.5, 8))), tmp_path, plots=plots, accuracy_m=0.05)

    empty, partial, outside = read_csv_rows(tmp_path / "plots.csv")
    assert (empty["count"], empty["coverage"], empty["flags"]) == ("0", "1.0", "")
    assert (partial["count"], partial["flags"]) == ("8", "partly seen")
    assert float(partial["coverage"]) == pytest.approx(0.5, abs=0.03)
    assert (outside["count"], outside["tassels_per_m2"], outside["flags"]) == ("", "", "not seen")


def test_narrow_plot_at_mosaic_border_is_fully_covered(render_crop_rows, write_mosaic, write_plots):
    east_m = 1200 * GSD_M
    north_m = 600 * GSD_M
    plots = write_plots(
        ((0.01, 0.01, 0.77, north_m - 0.01), {}),
        ((east_m - 0.77, 0.01, east_m - 0.01, north_m - 0.01), {}),
        ((east_m - 0.38, 0.5, east_m + 0.38, 3), {}),
    )

    (counts,) = count_field(write_mosaic(render_crop_rows((0.4, 8))), plots=plots).plots.values()

    assert [count.is_fully_covered for count in counts] == [True, True, False]
    assert counts[2].coverage == pytest.approx(0.5, abs=0.05)


def test_plots_outside_projection_range_have_no_coverage(crop_bgr, write_mosaic, tmp_path):
    corners_deg = (
        (ORIGIN_LON_DEG + 90, 0),
        (ORIGIN_LON_DEG + 180, ORIGIN_LAT_DEG),
        (ORIGIN_LON_DEG + 180, -ORIGIN_LAT_DEG),
        (0, 89.9),
    )
    outlines = [shapely.box(lon, lat, lon + 1e-4, lat + 1e-4) for lon, lat in corners_deg]
    features = [{"type": "Feature", "geometry": outline.__geo_interface__} for outline in outlines]
    plots = tmp_path / "a.geojson"
    plots.write_text(json.dumps({"type": "FeatureCollection", "features": features}))

    result = count_field(write_mosaic(crop_bgr[..., ::-1]), tmp_path, plots=plots)

    records = list(result.iterate_plot_records())
    assert [(record["count"], record["flags"]) for record in records] == [(None, "not seen")] * 4
    assert [record["area_m2"] for record in records[:2]] == pytest.approx([123, 92], abs=1)
    assert [warning.kind for warning in result.warnings] == ["plots-not-covered"]
