// Values as bytes. A struct takes part by listing its members in `fields()`, and an enum by naming
// its `kLast` value. A plain struct that lists none goes as it lies in memory. For any thread.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "core/peers.h"

namespace jaxcoll::wire {

static_assert(std::endian::native == std::endian::little);

template <typename T>
concept Struct = requires(T value) { value.fields(); };

template <typename T>
concept Plain = !Struct<T> && !std::is_same_v<T, bool> && std::is_trivially_copyable_v<T> &&
                (std::is_arithmetic_v<T> || std::is_aggregate_v<T>);

class Writer {
 public:
  explicit Writer(std::string& bytes) : bytes_(bytes) {}

  template <typename... Values>
  void operator()(const Values&... values) {
    (Put(values), ...);
  }

 private:
  void Raw(const void* data, size_t bytes) {
    if (bytes) bytes_.append(static_cast<const char*>(data), bytes);
  }

  void Put(const Plain auto& value) { Raw(&value, sizeof value); }
  void Put(bool value) { Put<uint8_t>(value); }
  template <typename Enum>
    requires std::is_enum_v<Enum>
  void Put(Enum value) {
    Put(static_cast<uint8_t>(value));
  }

  void Put(const std::string& text) {
    Put<uint32_t>(text.size());
    Raw(text.data(), text.size());
  }
  template <typename T>
  void Put(const std::vector<T>& items) {
    Put<uint32_t>(items.size());
    if constexpr (Plain<T>) {
      Raw(items.data(), items.size() * sizeof(T));
    } else {
      for (const T& item : items) Put(item);
    }
  }
  void Put(const Status& status) {
    Put(status.code());
    if (!status.ok()) (*this)(status.message(), status.ranks());
  }
  template <Struct T>
  void Put(const T& value) {
    std::apply(*this, const_cast<T&>(value).fields());
  }

  std::string& bytes_;
};

// Never reads past its input, and allocates only in proportion to it.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  // Whether all could be read.
  template <typename... Values>
  bool operator()(Values&... values) {
    return (Get(values) && ...);
  }
  bool done() const { return rest_.empty(); }

 private:
  bool Raw(void* data, size_t bytes) {
    if (bytes > rest_.size()) return false;
    if (bytes) std::memcpy(data, rest_.data(), bytes);
    rest_.remove_prefix(bytes);
    return true;
  }
  template <typename T>
  bool Choice(T& value, T last) {
    uint8_t index;
    if (!Get(index) || index > static_cast<uint8_t>(last)) return false;
    value = static_cast<T>(index);
    return true;
  }
  template <typename Sequence>
  bool Plains(Sequence& items) {
    uint32_t count;
    if (!Get(count) || count > rest_.size() / sizeof items[0]) return false;
    items.resize(count);
    return Raw(items.data(), count * sizeof items[0]);
  }

  bool Get(Plain auto& value) { return Raw(&value, sizeof value); }
  bool Get(bool& value) { return Choice(value, true); }
  template <typename Enum>
    requires std::is_enum_v<Enum>
  bool Get(Enum& value) {
    return Choice(value, Enum::kLast);
  }

  bool Get(std::string& text) { return Plains(text); }
  template <typename T>
  bool Get(std::vector<T>& items) {
    if constexpr (Plain<T>) {
      return Plains(items);
    } else {
      uint32_t count;
      if (!Get(count)) return false;
      for (items.clear(); count > 0; --count) {
        if (!Get(items.emplace_back())) return false;
      }
      return true;
    }
  }
  bool Get(Status& status) {
    Code code;
    if (!Choice(code, Code::kFailed)) return false;
    status = {};
    if (code == Code::kOk) return true;
    std::string message;
    std::vector<int> ranks;
    if (!(*this)(message, ranks)) return false;
    status = Status(code, std::move(message), std::move(ranks));
    return true;
  }
  bool Get(Struct auto& value) { return std::apply(*this, value.fields()); }

  std::string_view rest_;
};

template <typename... Values>
std::string Encode(const Values&... values) {
  std::string bytes;
  Writer{bytes}(values...);
  return bytes;
}

// Empty unless `bytes` is exactly one T.
template <typename T>
std::optional<T> Decode(std::string_view bytes) {
  T value;
  Reader read(bytes);
  if (!read(value) || !read.done()) return std::nullopt;
  return value;
}

// As Peers::Share, for a value.
template <typename T>
Result<std::vector<T>> Share(Peers& peers, const T& mine, Status status = {}) {
  JAXCOLL_ASSIGN(const std::vector<std::string> all, peers.Share(Encode(mine), std::move(status)));
  std::vector<T> values;
  for (const std::string& bytes : all) {
    const int rank = std::ssize(values);
    const std::optional<T> value = Decode<T>(bytes);
    if (!value) return Status(Code::kFailed, "a rank's set-up message arrived damaged.", {rank});
    values.push_back(*value);
  }
  return values;
}

}  // namespace jaxcoll::wire
