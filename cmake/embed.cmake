# Writes OUTPUT, a C++ file that holds the text of each of FILES (below ROOT) for NVRTC.
set(entries "")
foreach(path IN LISTS FILES)
  file(READ "${ROOT}/${path}" text)
  string(SHA256 digest "${text}")
  string(APPEND entries "    {\"${path}\", R\"ng_source(${text})ng_source\", \"${digest}\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"runtime/cuda/sources.h\"

namespace ng::cuda {

static const Source kSources[] = {
${entries}};

std::span<const Source> embedded_sources() { return kSources; }

}  // namespace ng::cuda
")
