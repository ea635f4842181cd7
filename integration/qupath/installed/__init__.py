"""Operations that need an installed QuPath, through paquo.

paquo is GPL-3 and Ice GPL-2 only, so they never share a process: only `java` imports paquo, and only `worker`
imports `java`. QuPath never opens the project file, because paquo's saving can lose data.
"""
