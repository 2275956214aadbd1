find_package(Python3 REQUIRED COMPONENTS Interpreter Development.Module)
# pip's PyTorch brings the pybind11 that it was built with.
find_path(PYBIND11_INCLUDE_DIR pybind11/pybind11.h HINTS ${TORCH_INSTALL_PREFIX}/include REQUIRED)
find_library(TORCH_PYTHON_LIBRARY torch_python HINTS ${TORCH_INSTALL_PREFIX}/lib REQUIRED)

# The build's copy of the package links to the sources, so that editing those needs no build.
set(package ${CMAKE_CURRENT_BINARY_DIR}/lockstep)
file(GLOB sources lockstep/*.py lockstep/*.pyi lockstep/py.typed)
file(GLOB subpackages lockstep/*/__init__.py)
list(TRANSFORM subpackages REPLACE "/__init__\\.py$" "")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS lockstep)
file(MAKE_DIRECTORY ${package})
foreach(source IN LISTS sources subpackages)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
file(CONFIGURE OUTPUT ${package}/_build.py
     CONTENT "VERSION = \"@PROJECT_VERSION@\"\nTORCH_VERSION = \"@Torch_VERSION@\"\n")

Python3_add_library(lockstep_python MODULE WITH_SOABI native/module.cc)
# Debian's pyconfig.h includes another, from a folder that a compiler with its own sysroot lacks.
if(Python3_INCLUDE_DIRS MATCHES "^/usr/include/")
  target_compile_options(lockstep_python PRIVATE -idirafter/usr/include)
endif()
target_link_libraries(lockstep_python PRIVATE lockstep lockstep_common ${TORCH_PYTHON_LIBRARY})
target_compile_options(lockstep_python PRIVATE -idirafter${PYBIND11_INCLUDE_DIR})
set_target_properties(lockstep_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden)

set(LOCKSTEP_INSTALL_PYTHONDIR
    ${CMAKE_INSTALL_LIBDIR}/python${Python3_VERSION_MAJOR}.${Python3_VERSION_MINOR}/site-packages
    CACHE STRING "Where the Python package is installed, relative to the prefix")
if(SKBUILD)
  set(destination lockstep)
  set(to_libraries lib)
else()
  set(destination ${LOCKSTEP_INSTALL_PYTHONDIR}/lockstep)
  file(RELATIVE_PATH to_libraries /${destination} /${CMAKE_INSTALL_LIBDIR})
endif()
set_target_properties(lockstep_python PROPERTIES INSTALL_RPATH $ORIGIN/${to_libraries})
install(TARGETS lockstep_python DESTINATION ${destination})
install(FILES ${sources} ${package}/_build.py DESTINATION ${destination})
install(DIRECTORY ${subpackages} DESTINATION ${destination} PATTERN __pycache__ EXCLUDE)

# The rest makes the script behind `lockstep selftest`, once for the build and once to install. In
# the script, `to_packages` leads from its own folder to the folder that holds the package.
set(script ${CMAKE_CURRENT_SOURCE_DIR}/lockstep-selftest.in)
set(interpreter ${Python3_EXECUTABLE})
set(to_packages ../python)
configure_file(${script} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/lockstep-selftest @ONLY)

set(installed_script ${CMAKE_CURRENT_BINARY_DIR}/lockstep-selftest)
if(SKBUILD)
  # pyproject.toml makes the script an entry point, like the built-in trainer's launcher.
  set(interpreter "/usr/bin/env python3")
  set(to_packages ..)
  configure_file(${script} ${installed_script} @ONLY)
  install(FILES ${installed_script} DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME _lockstep_selftest.py)
else()
  file(RELATIVE_PATH to_packages /${CMAKE_INSTALL_BINDIR} /${LOCKSTEP_INSTALL_PYTHONDIR})
  # A prefix's own Python comes first, since the build's Python may not be shipped with the prefix.
  set(own_python bin/python${Python3_VERSION_MAJOR}.${Python3_VERSION_MINOR})
  install(CODE "
    get_filename_component(interpreter \"\${CMAKE_INSTALL_PREFIX}/${own_python}\" ABSOLUTE)
    if(NOT EXISTS \"\${interpreter}\")
      set(interpreter \"${Python3_EXECUTABLE}\")
    endif()
    set(to_packages \"${to_packages}\")
    configure_file(\"${script}\" \"${installed_script}\" @ONLY)")
  install(PROGRAMS ${installed_script} TYPE BIN)
endif()
