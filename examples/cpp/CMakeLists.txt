cmake_minimum_required(VERSION 3.16)
project(fit_line CXX)

find_package(Lockstep REQUIRED)
add_executable(fit_line fit_line.cc)
target_link_libraries(fit_line Lockstep::lockstep)
