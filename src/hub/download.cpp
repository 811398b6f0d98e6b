#include "download.hpp"

#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <random>
#include <vector>

#include "pptrain/base/activity.hpp"
#include "pptrain/base/error.hpp"
#include "pptrain/base/log.hpp"
#include "pptrain/base/numbers.hpp"
#include "pptrain/base/system.hpp"
#include "retries.hpp"

namespace pptrain {
namespace {

void for_each_piece(const fs::path& path, const std::function<void(std::span<const std::byte>)>& use) {
  const File file(path, File::Mode::read);
  std::vector<std::byte> piece;
  for (int64_t offset = 0, size = file.size(); offset < size; offset += std::ssize(piece)) {
    piece.resize(std::min(4 * mebibyte, size - offset));
    file.read(offset, piece);
    use(piece);
    note_progress();
  }
}

std::string hash_of(const fs::path& path, const EVP_MD* algorithm, std::string_view prefix = {}) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit_ex(hash.get(), algorithm, nullptr);
  EVP_DigestUpdate(hash.get(), prefix.data(), prefix.size());
  for_each_piece(path, [&](auto piece) { EVP_DigestUpdate(hash.get(), piece.data(), piece.size()); });
  std::vector<unsigned char> digest(EVP_MD_size(algorithm));
  EVP_DigestFinal_ex(hash.get(), digest.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

bool is_intact(const Download& file, const fs::path& path) {
  std::error_code absent;
  const auto size = static_cast<int64_t>(fs::file_size(path, absent));
  if (absent || size != file.size.value_or(size)) return false;
  if (file.etag.size() == 64) return hash_of(path, EVP_sha256()) == file.etag;
  if (file.etag.size() != 40) return true;  // a mirror's own kind of tag
  // The Hub gives git's hash of the blob. A mirror may give that of the bare content.
  return hash_of(path, EVP_sha1(), fmt::format("blob {}{}", size, '\0')) == file.etag ||
         hash_of(path, EVP_sha1()) == file.etag;
}

// Each process writes to DESTINATION.pptrain.HOST.PID-RANDOM.incomplete, since on some cluster file systems a lock does
// not keep other hosts out.
std::string prefix_of_all(const fs::path& destination) { return destination.string() + ".pptrain."; }
std::string prefix_of_host(const fs::path& destination) { return prefix_of_all(destination) + host_name() + "."; }

struct Partial {
  fs::path path;
  int64_t size;
};

/// Also those of huggingface_hub.
std::vector<Partial> partials_of(const fs::path& destination) {
  std::vector<Partial> partials;
  for (const fs::path& path : fs::directory_iterator(destination.parent_path())) {
    if (!path.string().starts_with(destination.string() + ".") || path.extension() != ".incomplete") continue;
    std::error_code gone;
    const auto size = static_cast<int64_t>(fs::file_size(path, gone));
    if (!gone) partials.push_back({path, size});
  }
  return partials;
}

bool writer_has_ended(const fs::path& partial, const fs::path& destination) {
  const std::string prefix = prefix_of_host(destination);
  if (!partial.string().starts_with(prefix)) return false;
  const int process = std::atoi(partial.c_str() + prefix.size());
  return process > 0 && kill(process, 0) != 0 && errno == ESRCH;
}

/// Starts `own` with the longest partial file. One that may still be written to is copied.
bool inherit(const fs::path& own, const fs::path& destination) {
  const std::vector<Partial> partials = partials_of(destination);
  if (partials.empty()) return false;
  const fs::path longest = std::ranges::max(partials, {}, &Partial::size).path;
  std::error_code taken_by_another;
  if (writer_has_ended(longest, destination)) {
    fs::rename(longest, own, taken_by_another);
    return !taken_by_another;
  }
  File output(own, File::Mode::replace);
  try {
    for_each_piece(longest, [&](auto piece) { output.write(piece); });
  } catch (const Refusal&) {
    return output.size() > 0;  // it is unreadable, or went away meanwhile
  }
  return true;
}

void receive_rest(const Download& file, const fs::path& partial) {
  File output(partial, File::Mode::append);
  int64_t received = output.size();
  ProgressBar bar("Downloading " + file.title, file.size.value_or(0), received);
  const auto receive = [&](std::string_view bytes) {
    output.write(bytes);
    received += std::ssize(bytes);
    if (file.size) bar.update(received, format_bytes(received) + " of " + format_bytes(*file.size));
  };
  while (!file.size || received < *file.size) {
    const int64_t before = received;
    const HttpResponse response = with_retries([&] { return http_get(file.request, received, receive); });
    if (!file.size && response.failure.empty() && response.status < 300) break;
    if (received > before) continue;
    const std::string cause =
        response.failure.empty() ? fmt::format("HTTP status {}", response.status) : response.failure;
    fail("the download of {} stopped after {}: {}. The same command continues it", file.title, format_bytes(received),
         server_trouble(response).value_or(cause));
  }
  output.sync();
}

void download_through(const fs::path& own, const Download& file, const fs::path& destination) {
  // What was inherited can be the cause of damage, so then there is a second attempt without it.
  for (bool inherited = file.size && inherit(own, destination);; inherited = false) {
    receive_rest(file, own);
    if (is_intact(file, own)) return rename_durably(own, destination);
    if (!fs::remove(own) && is_intact(file, destination)) return;  // another process was faster, and has cleared up
    if (!inherited) fail("{} arrived damaged: its size or checksum is wrong. Run the same command again", file.title);
  }
}

}  // namespace

void download(const Download& file, const fs::path& destination) {
  note_progress("downloading " + file.title);
  if (is_intact(file, destination)) return;
  try {
    download_through(fmt::format("{}{}-{:x}.incomplete", prefix_of_host(destination), getpid(), std::random_device()()),
                     file, destination);
  } catch (const std::runtime_error&) {
    if (!is_intact(file, destination)) throw;  // else a faster process has removed the partial file in mid-use
  }
  for (const Partial& partial : partials_of(destination)) {
    std::error_code of_another_user;
    if (partial.path.string().starts_with(prefix_of_all(destination))) fs::remove(partial.path, of_another_user);
  }
}

int64_t partial_bytes(const fs::path& destination) {
  int64_t bytes = 0;
  for (const Partial& partial : partials_of(destination)) bytes += partial.size;
  return bytes;
}

}  // namespace pptrain
