# For arm.sh: the `llama` library only builds graphs, so it is compiled quickly and unoptimised.
if(PROJECT_NAME STREQUAL "llama.cpp")
    cmake_language(DEFER CALL target_compile_options llama PRIVATE -O0)
endif()
