find_package(Boost 1.81 REQUIRED CONFIG)
# libcurl is loaded on first use, so only its headers are needed here.
find_path(TANDEM_CURL_INCLUDE_DIR curl/curl.h REQUIRED)

tandem_library(net DEPENDS tandem_base Boost::headers ${CMAKE_DL_LIBS})
target_include_directories(tandem_net SYSTEM PRIVATE "${TANDEM_CURL_INCLUDE_DIR}")
target_compile_definitions(tandem_net PRIVATE BOOST_ASIO_NO_DEPRECATED)
