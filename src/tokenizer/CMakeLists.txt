# Linked statically, so that the program runs on a host without them.
find_library(pcre2_library NAMES libpcre2-8.a pcre2-8 REQUIRED)
find_library(utf8proc_library NAMES libutf8proc.a utf8proc REQUIRED)

tandem_library(tokenizer DEPENDS tandem_checkpoint "${pcre2_library}" "${utf8proc_library}")
