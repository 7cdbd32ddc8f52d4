# cmake -DOUTPUT=FILE -DFILES=A;B -P embed_web.cmake writes the definition of web_files() in src/server/web/web_files.h.
set(entries "")
foreach(path IN LISTS FILES)
  cmake_path(GET path FILENAME name)
  file(SIZE "${path}" size)
  file(READ "${path}" digits HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${digits}")
  string(APPEND entries "      {\"${name}\", {\"${escaped}\", ${size}}},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"server/web/web_files.h\"

std::span<const tandem::server::WebFile> tandem::server::web_files() {
  static constexpr WebFile kFiles[] = {
${entries}  };
  return kFiles;
}
")
