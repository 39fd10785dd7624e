"""What the tests of the pages read from them."""

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def drawn(page):
    for charts in page.locator(".chart").all():
        expect(charts).to_have_attribute("aria-busy", "false")


def ids(page):
    return names(page, "table")


def current(page, view):
    return page.locator(f'#{view} [aria-current="true"]')


def painted(chart):
    """How many pixels of a chart have a colour. An empty frame with its axes has only shades of grey."""
    return chart.locator("canvas").first.evaluate(
        """canvas => {
            const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
            let coloured = 0;
            for (let i = 0; i < pixels.length; i += 4) {
                if (pixels[i + 3] > 60 && Math.abs(pixels[i] - pixels[i + 2]) > 60) coloured++;
            }
            return coloured;
        }"""
    )


def column(page, title):
    """Its cells in the table of operators."""
    number = page.locator("#table th").all_inner_texts().index(title)
    return page.locator(f"#table tbody td:nth-child({number + 1})").all_inner_texts()


def names(page, table):
    """The first cell of each row."""
    return page.locator(f"#{table} tbody tr > :first-child").all_inner_texts()


def overflowing(page):
    """What has to be scrolled sideways, or is cut. A heat map is a picture, and may scroll in its frame."""
    return page.locator("html, .card, .scroller:not(:has(.heat)), table:not(.heat) :is(td, th)").evaluate_all(
        "all => all.filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.outerHTML.slice(0, 150))"
    )


def narrowest(cells):
    return min(cell.bounding_box()["width"] for cell in cells.all())


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")
