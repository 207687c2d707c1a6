"""Finds the names in a formatted C++ file, to tell which files can be compiled as one."""

import re

WORD = re.compile(r"(?<![.>\w])\w+")
QUALIFIED = re.compile(r"(?<=::)\w+|\w+(?=::)")
COMMENT_OR_STRING = re.compile(r'//.*|"(?:\\.|[^"\\\n])*"')
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
# Formatted code starts a declaration in the first column. Its name is the last word before a bracket or the like.
DECLARATION = re.compile(
    r"^(?:template <.*>\s)?(?!template|using (?:enum|namespace))[a-zA-Z\[][^(={\n]*?(\w+)(?: final)? ?(?:[(={;\[]|: )",
    re.M,
)


def private_names(text: str) -> set[str]:
    return {name for body in UNNAMED_NAMESPACE.findall(text) for name in DECLARATION.findall(body)}
