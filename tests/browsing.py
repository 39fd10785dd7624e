"""What the tests of report.html read from the page."""

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def drawn(page):
    for charts in page.locator(".chart").all():
        expect(charts).to_have_attribute("aria-busy", "false")


def ids(page):
    return page.locator("#table tbody td:first-child").all_inner_texts()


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


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")
