"""Finds and presses things on the page."""

import re

TIMES = "\N{MULTIPLICATION SIGN}"


def box(page, headline):
    title = page.locator(":scope > text:first-of-type").filter(
        has_text=re.compile(f"^{re.escape(headline)}$")
    )
    return page.locator(".node").filter(has=title)


def click(page, headline):
    box(page, headline).first.locator("text").first.click()


def headlines(page):
    return page.locator(".node > text:first-of-type").all_text_contents()


def panel(page):
    return page.locator("#panel").text_content()


def title(page):
    return page.locator("#panel h2").text_content()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def go_to(page, query):
    """Selects the first match, and leaves the search."""
    page.fill("#search", query)
    press(page, "Enter", "Escape")


def rows(page, selector="#list .link"):
    """The cells of each link."""
    cells = "(links) => links.map((link) => [...link.children].map((cell) => cell.textContent))"
    return page.locator(selector).evaluate_all(cells)


def under(heading):
    """A selector for the first link under one of the side panel's headings."""
    return f'aside h3:text-is("{heading}") + .link'


def camera(page):
    return page.get_attribute("#scene", "transform")
