// The test framework: TEST(Name) { CHECK(...); }. A failed check, on any thread, ends the program.
#pragma once

#include <sstream>
#include <string>

#include "core/status.h"

namespace jaxcoll::testing {

bool Register(const char* name, void (*test)());
int RunTests(const char* filter);
[[noreturn]] void Fail(const char* file, int line, const std::string& what);

inline const Status& StatusOf(const Status& status) { return status; }
template <typename T>
const Status& StatusOf(const Result<T>& result) {
  return result.status();
}

template <typename T>
std::string Show(const T& value) {
  std::ostringstream text;
  if constexpr (requires { text << value; }) {
    text << value;
  } else if constexpr (requires { value.begin(); }) {
    for (const auto& item : value) text << Show(item) << " ";
  } else {
    text << "?";
  }
  return text.str();
}

}  // namespace jaxcoll::testing

#define TEST(name)                                                                        \
  static void name();                                                                     \
  [[maybe_unused]] static const bool name##_ = ::jaxcoll::testing::Register(#name, name); \
  static void name()

#define CHECK_OR_SAY(condition, what)                                       \
  do {                                                                      \
    if (!(condition)) ::jaxcoll::testing::Fail(__FILE__, __LINE__, (what)); \
  } while (false)

#define CHECK(...) CHECK_OR_SAY((__VA_ARGS__), #__VA_ARGS__)

#define CHECK_EQ(actual, ...)                                                               \
  do {                                                                                      \
    const auto actual_ = (actual);                                                          \
    const auto expected_ = (__VA_ARGS__);                                                   \
    CHECK_OR_SAY(actual_ == expected_, #actual " is " + ::jaxcoll::testing::Show(actual_) + \
                                           ", not " + ::jaxcoll::testing::Show(expected_)); \
  } while (false)

// These two take a Status or a Result.
#define CHECK_OK(...)                                                            \
  do {                                                                           \
    const ::jaxcoll::Status status_ = ::jaxcoll::testing::StatusOf(__VA_ARGS__); \
    CHECK_OR_SAY(status_.ok(), status_.ToString());                              \
  } while (false)

// `part` is looked for in Status::ToString.
#define CHECK_ERROR(outcome, expected_code, part)                                                \
  do {                                                                                           \
    const ::jaxcoll::Status status_ = ::jaxcoll::testing::StatusOf(outcome);                     \
    CHECK_OR_SAY(                                                                                \
        status_.code() == (expected_code) && status_.ToString().find(part) != std::string::npos, \
        "expected " #expected_code " with " #part ", got " + status_.ToString());                \
  } while (false)
