find_package(OpenSSL REQUIRED COMPONENTS Crypto)
tandem_library(hub DEPENDS tandem_checkpoint tandem_net OpenSSL::Crypto)
