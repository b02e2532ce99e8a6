"""What the docs tell a newcomer to type works, and their links lead somewhere."""

import re

from helpers import REPOSITORY, run_doc_commands


def test_every_line_of_the_quick_start_runs(tmp_path):
    printed = run_doc_commands(REPOSITORY / "README.md", tmp_path)
    assert len(printed) > 10 and "input_psnr" in printed[-1]


def test_every_link_leads_to_a_file_and_a_heading():
    pages = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]
    links = [
        (page, *link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 40
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), (page, path)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (page, anchor)
