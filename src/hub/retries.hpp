#pragma once

#include "http.hpp"

namespace pptrain {

/// Asks again after a broken connection, a server's error or a rate limit, and says what it waits for. Returns the last
/// answer.
HttpResponse with_retries(const std::function<HttpResponse()>& ask);

/// Cause and remedy, if the server is limiting requests or is out of order.
std::optional<std::string> server_trouble(const HttpResponse& response);

}  // namespace pptrain
