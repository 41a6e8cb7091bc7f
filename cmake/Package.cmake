# cmake --install, and the .deb and the tarball that cpack makes.
include(GNUInstallDirs)

# NVIDIA's libraries and Arrow stay where the build found them, unless LD_LIBRARY_PATH has others.
set(programs tessera)
if(TARGET tessera-arrow)
  list(APPEND programs tessera-arrow)
endif()
set_target_properties(${programs} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS ${programs})
install(FILES packaging/tessera.bash RENAME tessera
  DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES README.md LICENSE TYPE DOC)
install(DIRECTORY docs TYPE DOC)

set(CPACK_GENERATOR TGZ DEB)
set(CPACK_PACKAGE_CONTACT "The Tessera maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Sharded training of language models")
set(CPACK_PACKAGE_DESCRIPTION "Tessera pretrains and fine-tunes Hugging Face models on GPUs or CPUs.")
set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
include(CPack)
