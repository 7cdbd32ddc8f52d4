tandem_library(advice
  SOURCES changes.cpp diagnosis.cpp doctor.cpp forecast.cpp machine_figures.cpp plan_report.cpp planning.cpp
          speed_model.cpp
  DEPENDS tandem_engine nlohmann_json::nlohmann_json)
