tandem_library(formats SOURCES pack.cpp DEPENDS tandem_base)
target_compile_options(tandem_formats PRIVATE -O3)
