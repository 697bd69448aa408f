"""MkDocs hooks that make pages of the notebooks, from their stored outputs, and of the examples."""

import re
from pathlib import Path

import nbformat
from mkdocs.structure.files import File
from nbconvert import MarkdownExporter

TEMPLATE = r"""
{% extends "index.md.j2" %}
{% block stream %}{{ output.text | as_output }}{% endblock %}
{% block data_text %}{{ output.data["text/plain"] | as_output }}{% endblock %}
{% block data_png %}![A plot](data:image/png;base64,{{ output.data["image/png"] | trim }}){% endblock %}
{% block data_svg %}<div class="drawing">{{ output.data["image/svg+xml"] }}</div>{% endblock %}
"""


def notebook_as_markdown(path):
    exporter = MarkdownExporter(raw_template=TEMPLATE, config={"ExtractOutputPreprocessor": {"enabled": False}})
    exporter.register_filter("as_output", lambda text: f"\n``` {{ .text .output .no-copy }}\n{text.rstrip()}\n```\n")
    return exporter.from_notebook_node(nbformat.read(path, 4))[0]


def script_as_markdown(path):
    return f"# {path.name}\n\n````python\n{path.read_text(encoding='utf-8')}````\n"


CONVERTERS = {".ipynb": notebook_as_markdown, ".py": script_as_markdown}


class ConvertedPage(File):
    """A page that keeps its source's name, so that one link works both in the repository and on the site."""

    def is_documentation_page(self):
        return True

    @property
    def content_string(self):
        path = Path(self.abs_src_path)
        return f"{CONVERTERS[path.suffix](path)}\nIn a clone, this page is `docs/{self.src_uri}`.\n"


def on_files(files, config):
    for file in list(files):
        if file.src_dir == config.docs_dir and Path(file.src_uri).suffix in CONVERTERS:
            files.remove(file)
            if file.inclusion.is_included():
                files.append(ConvertedPage(file.src_uri, file.src_dir, file.dest_dir, config.use_directory_urls))


def on_page_markdown(markdown, page, config, files):
    """The site holds docs/ alone, so a link to another file of the repository becomes its text."""
    docs, folder = Path(config.docs_dir).resolve(), Path(page.file.abs_src_path).parent

    def unlinked(link):
        target = (folder / link[2]).resolve()
        return link[1] if target.exists() and not target.is_relative_to(docs) else link[0]

    return re.sub(r"\[([^][]+)\]\((\.\./[^)#]+)[^)]*\)", unlinked, markdown)
