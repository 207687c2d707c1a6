#include "runtime/library.h"

#include "support.h"

namespace ng {
namespace {

// A library is never closed, so each test gives its copy a file name of its own.
class LibraryTest : public testing::Test {
 protected:
  fs::path install(const fs::path& subfolder) const {
    fs::create_directories(folder() / subfolder);
    fs::copy_file(NG_SAMPLE_LIBRARY, folder() / subfolder / file());
    return folder() / subfolder / file();
  }

  Library open() const {
    return Library({"The sample", {"libabsent.so", file_.c_str()}, {"wheel"}, "Get one."});
  }
  const fs::path& folder() const { return scratch_.path(); }
  const std::string& file() const { return file_; }

 private:
  ScratchFolder scratch_;
  std::string file_ = format("lib{}.so", scratch_.path().filename().string());
};

constexpr const char* kSearchPath = "NARROWGAUGE_LIBRARY_PATH";

TEST_F(LibraryTest, IsFoundInAWheel) {
  const fs::path path = install("wheel");
  add_package_folder(folder());
  const Library library = open();
  EXPECT_EQ(library.path(), path);
  EXPECT_EQ(library.function<int(int)>("sample_twice")(21), 42);
}

TEST_F(LibraryTest, TheSearchPathComesBeforeWheels) {
  install("wheel");
  add_package_folder(folder());
  const fs::path path = install("given");
  const ScopedVariable search(kSearchPath,
                              format("{}/absent:{}/given", folder().string(), folder().string()));
  EXPECT_EQ(open().path(), path);
}

TEST_F(LibraryTest, TheLoadedCopyComesBeforeTheSearchPath) {
  const Library::Source source{"The sample", {"libsample_library.so"}, {}, "Get one."};
  const auto open_from = [&](const char* subfolder) {
    fs::rename(install(subfolder), folder() / subfolder / source.files[0]);
    const ScopedVariable search(kSearchPath, folder() / subfolder);
    return Library(source);
  };
  const Library first = open_from("first");
  EXPECT_EQ(open_from("second").handle(), first.handle());
}

TEST_F(LibraryTest, AnAbsentOneIsNamedWithTheRemedy) {
  EXPECT_TRUE(fails(Fault::kMissingLibrary, {"The sample", "libabsent.so", "Get one."}, [&] { open(); }));
}

TEST_F(LibraryTest, ADamagedOneIsNamedByItsPath) {
  write_file(folder() / file(), "not a library");
  // `PATH=$PATH:folder` leaves an empty entry when the variable was not set.
  for (const char* pattern : {"{}", ":{}"}) {
    const ScopedVariable search(kSearchPath, format(pattern, folder().string()));
    EXPECT_TRUE(fails(Fault::kMissingLibrary, {folder() / file(), "Get one."}, [&] { open(); })) << pattern;
  }
}

TEST_F(LibraryTest, ADamagedOneDoesNotHideAGoodOne) {
  write_file(install("damaged"), "not a library");
  const fs::path path = install("good");
  const ScopedVariable search(kSearchPath,
                              format("{}/damaged:{}/good", folder().string(), folder().string()));
  EXPECT_EQ(open().path(), path);
}

TEST_F(LibraryTest, AMissingFunctionMeansAnOldVersion) {
  const fs::path path = install("given");
  const ScopedVariable search(kSearchPath, folder() / "given");
  EXPECT_TRUE(fails(Fault::kMissingLibrary, {path, "too old", "sample_thrice", "Get one."},
                    [&] { open().function<int(int)>("sample_thrice"); }));
}

}  // namespace
}  // namespace ng
