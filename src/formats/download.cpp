#include "download.hpp"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <thread>
#include <vector>

#include "pptrain/core/activity.hpp"
#include "pptrain/core/error.hpp"
#include "pptrain/core/log.hpp"
#include "pptrain/core/numbers.hpp"

namespace pptrain {
namespace {

std::string sha256_of(const fs::path& path) {
  const File file(path, File::Mode::read);
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit_ex(hash.get(), EVP_sha256(), nullptr);
  std::vector<std::byte> piece;
  for (int64_t offset = 0, size = file.size(); offset < size; offset += std::ssize(piece)) {
    piece.resize(std::min(4 * mebibyte, size - offset));
    file.read(offset, piece);
    EVP_DigestUpdate(hash.get(), piece.data(), piece.size());
    note_progress();
  }
  std::array<unsigned char, 32> digest{};
  EVP_DigestFinal_ex(hash.get(), digest.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace

HttpResponse with_retries(const std::function<HttpResponse()>& ask) {
  HttpResponse response = ask();
  for (int pause = 250; pause <= 4000; pause *= 4) {
    if (response.failure.empty() && response.status != 429 && response.status < 500) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(pause));
    note_progress();
    response = ask();
  }
  return response;
}

void download(const Download& file, const fs::path& destination) {
  const fs::path partial = destination.string() + ".incomplete";
  File output(partial, File::Mode::append);
  int64_t received = output.size();
  note_progress("downloading " + file.title);
  ProgressBar bar("Downloading " + file.title, file.size, received);
  const auto receive = [&](std::string_view bytes) {
    output.write(bytes);
    received += std::ssize(bytes);
    bar.update(received, format_bytes(received) + " of " + format_bytes(file.size));
  };
  while (received < file.size) {
    const int64_t before = received;
    const HttpResponse response = with_retries([&] { return http_get(file.request, received, receive); });
    if (received > before) continue;
    fail("the download of {} stopped at {} of {}: {}. Run the same command again to continue it", file.title,
         format_bytes(received), format_bytes(file.size),
         response.failure.empty() ? fmt::format("HTTP status {}", response.status) : response.failure);
  }
  if (received != file.size || (file.sha256 && sha256_of(partial) != *file.sha256)) {
    fs::remove(partial);
    fail("{} arrived damaged: its size or checksum is wrong. Run the same command again", file.title);
  }
  output.sync();
  rename_durably(partial, destination);
}

}  // namespace pptrain
