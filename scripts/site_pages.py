"""MkDocs hooks that give the site a page for each file outside docs/ that the manual links to."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
PAGES = {"README.md": "overview.md", "CONTRIBUTING.md": "contributing.md"}
OUTWARD_LINK = re.compile(r"(?<=\]\()\.\./([^)#]+)")
LOCAL_LINK = re.compile(r"(?<=\]\()(?!https?:)([^)#]+)")


def page_for(path):
    return PAGES.get(path, f"source/{path.rstrip('/')}.md")


def as_if_in_docs(text):
    return LOCAL_LINK.sub(lambda link: posixpath.relpath(link[1], "docs"), text)


def listing(path):
    """The text of a file, or of the files directly in a folder."""
    files = sorted(filter(Path.is_file, (ROOT / path).iterdir())) if (ROOT / path).is_dir() else [ROOT / path]
    blocks = (f'````{file.suffix[1:] or "text"} title="{file.name}"\n{file.read_text()}````\n' for file in files)
    return "\n".join([f"# {path}\n", *blocks])


def on_files(files, config):
    pages = {page: as_if_in_docs((ROOT / path).read_text()) for path, page in PAGES.items()}
    for text in [*pages.values(), *(file.content_string for file in files.documentation_pages())]:
        for path in OUTWARD_LINK.findall(text):
            if page_for(path) not in pages and (ROOT / path).exists():  # MkDocs reports the link to any other
                pages[page_for(path)] = listing(path)
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, **_):
    return OUTWARD_LINK.sub(lambda link: page_for(link[1]), markdown)
