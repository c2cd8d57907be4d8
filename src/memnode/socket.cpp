/*
 * socket.cpp
 *	  Messages over TCP, and waits that end.
 */
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <system_error>
#include <thread>

#include "memnode/socket.h"

namespace tippy::memnode
{

constexpr Milliseconds check_interval{50};
constexpr Milliseconds longest_poll{60000};
constexpr size_t least_input = size_t{16} * 1024;

/* A machine that has vanished is noticed within about a minute, even on an idle connection. */
constexpr int keepalive_idle_s = 30;
constexpr int keepalive_interval_s = 4;

Failure
lost(const std::string &what, int error)
{
	return {TIPPY_FAULT_UNREACHABLE, what + ": " + std::generic_category().message(error)};
}

static const char *const closed_text = "the connection was closed";

Failure
closed()
{
	return {TIPPY_FAULT_UNREACHABLE, closed_text};
}

bool
is_closed(const TippyEngineError &error)
{
	return strcmp(error.message, closed_text) == 0;
}

Failure
silence(Milliseconds limit)
{
	return {TIPPY_FAULT_UNREACHABLE, "no answer within " + std::to_string(limit.count()) + " ms"};
}

Wait::Wait(Milliseconds limit, std::function<void()> check)
	: limit_(limit), deadline_(Clock::now() + limit), check_(std::move(check))
{
}

/* What has arrived counts even past the deadline, for it may be this process that was held up. */
void
Wait::poll(pollfd *descriptors, size_t count) const
{
	for (;;)
	{
		Milliseconds left = std::max(std::chrono::ceil<Milliseconds>(deadline_ - Clock::now()), Milliseconds(0));
		Milliseconds step = std::min(left, check_ ? check_interval : longest_poll);
		int ready = ::poll(descriptors, count, static_cast<int>(step.count()));

		if (ready > 0)
			return;
		if (ready < 0 && errno != EINTR)
			throw lost("could not poll", errno);
		if (check_)
			check_();
		if (left.count() == 0)
			throw silence(limit_);
	}
}

bool
Wait::pause() const
{
	if (check_)
		check_();
	if (Clock::now() + check_interval > deadline_)
		return false;
	std::this_thread::sleep_for(check_interval);
	return true;
}

bool
split_address(const std::string &text, std::string *host, std::string *port)
{
	size_t colon = text.rfind(':');

	if (colon == std::string::npos)
		return false;
	*host = text.substr(0, colon);
	*port = text.substr(colon + 1);
	if (host->size() > 2 && host->front() == '[' && host->back() == ']')
		*host = host->substr(1, host->size() - 2);
	else if (host->find(':') != std::string::npos)
		return false;
	return !host->empty() && host->find_first_of(" \t\r\n[]/") == std::string::npos && !port->empty() &&
		   port->size() <= 5 && port->find_first_not_of("0123456789") == std::string::npos && std::stoi(*port) > 0 &&
		   std::stoi(*port) <= UINT16_MAX;
}

std::vector<Address>
Address::resolve(const std::string &text)
{
	std::vector<Address> addresses;
	std::string host;
	std::string port;
	addrinfo hints{};
	addrinfo *found = nullptr;

	if (!split_address(text, &host, &port))
		throw Failure(TIPPY_FAULT_REFUSED, "\"" + text + "\" is not of the form host:port");
	hints.ai_socktype = SOCK_STREAM;
	if (int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &found); error != 0)
		throw Failure(TIPPY_FAULT_UNREACHABLE, "could not look up \"" + host + "\": " + gai_strerror(error));

	std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);

	for (; found != nullptr; found = found->ai_next)
	{
		Address address;
		auto is_repeated = [&](const Address &other) { return other.text() == address.text(); };

		address.size = found->ai_addrlen;
		memcpy(&address.storage, found->ai_addr, address.size);
		if (std::none_of(addresses.begin(), addresses.end(), is_repeated))
			addresses.push_back(address);
	}
	return addresses;
}

sockaddr *
Address::get()
{
	return reinterpret_cast<sockaddr *>(&storage);
}

Address
Address::with_port(uint16_t port) const
{
	Address other = *this;

	if (storage.ss_family == AF_INET)
		reinterpret_cast<sockaddr_in *>(&other.storage)->sin_port = htons(port);
	else
		reinterpret_cast<sockaddr_in6 *>(&other.storage)->sin6_port = htons(port);
	return other;
}

bool
Address::is_loopback() const
{
	if (storage.ss_family == AF_INET)
		return ntohl(reinterpret_cast<const sockaddr_in *>(&storage)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
	return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6 *>(&storage)->sin6_addr);
}

bool
Address::is_wildcard() const
{
	if (storage.ss_family == AF_INET)
		return reinterpret_cast<const sockaddr_in *>(&storage)->sin_addr.s_addr == INADDR_ANY;
	return IN6_IS_ADDR_UNSPECIFIED(&reinterpret_cast<const sockaddr_in6 *>(&storage)->sin6_addr);
}

std::string
Address::text() const
{
	char host[NI_MAXHOST] = "?";
	char port[NI_MAXSERV] = "?";

	getnameinfo(reinterpret_cast<const sockaddr *>(&storage), size, host, sizeof(host), port, sizeof(port),
				NI_NUMERICHOST | NI_NUMERICSERV);
	return storage.ss_family == AF_INET6 ? std::string("[") + host + "]:" + port : std::string(host) + ":" + port;
}

Bell::Bell() : fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))
{
	if (fd < 0)
		throw lost("could not create an eventfd", errno);
}

Bell::~Bell()
{
	close(fd);
}

void
Bell::ring() const
{
	eventfd_write(fd, 1);
}

void
Bell::silence() const
{
	eventfd_t rings = 0;

	eventfd_read(fd, &rings);
}

static int
connect_to(const std::string &text, const Wait &wait)
{
	int error = 0;

	for (Address address : Address::resolve(text))
	{
		int fd = socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
		std::unique_ptr<int, void (*)(const int *)> owner(&fd, [](const int *unused) { close(*unused); });
		pollfd connected = {fd, POLLOUT, 0};
		socklen_t size = sizeof(error);

		error = fd < 0 || connect(fd, address.get(), address.size) != 0 ? errno : 0;
		if (error == EINPROGRESS)
		{
			wait.poll(&connected, 1);
			getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size);
		}
		if (error == 0)
			return *owner.release();
	}
	throw lost("could not connect", error);
}

Socket::Socket(int descriptor, size_t most) : fd(descriptor), most(most)
{
	const int on = 1;

	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof(on));
	setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &keepalive_idle_s, sizeof(int));
	setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &keepalive_interval_s, sizeof(int));
}

Socket::Socket(const std::string &address, const Wait &wait) : Socket(connect_to(address, wait), max_greeting)
{
}

Socket::~Socket()
{
	close(fd);
}

void
Socket::send(std::string_view frame, const Wait &wait)
{
	pollfd writable = {fd, POLLOUT, 0};

	if (status != nullptr)
		count(&status->bytes_sent, frame.size());
	while (!frame.empty())
	{
		ssize_t sent = ::send(fd, frame.data(), frame.size(), MSG_NOSIGNAL | MSG_DONTWAIT);

		if (sent >= 0)
			frame.remove_prefix(sent);
		else if (errno == EAGAIN || errno == EINTR)
			wait.poll(&writable, 1);
		else
			throw errno == EPIPE || errno == ECONNRESET ? closed() : lost("could not send", errno);
	}
}

std::optional<Message>
Socket::take()
{
	for (;;)
	{
		size_t held = end_ - begin_;
		size_t needed = held < frame_header ? frame_header : frame_size(&input_[begin_], most);

		if (held >= needed)
		{
			begin_ += needed;
			return decode(std::string_view(input_).substr(begin_ - needed, needed));
		}
		memmove(input_.data(), input_.data() + begin_, begin_ > 0 ? held : 0);
		begin_ = 0;
		end_ = held;
		input_.resize(std::max({input_.size(), needed, std::min(least_input, most)}));

		ssize_t received = recv(fd, &input_[end_], input_.size() - end_, MSG_DONTWAIT);

		if (received == 0 || (received < 0 && errno == ECONNRESET))
			throw closed();
		if (received < 0 && errno != EAGAIN && errno != EINTR)
			throw lost("could not receive", errno);
		if (received < 0)
			return std::nullopt;
		end_ += received;
		if (status != nullptr)
			count(&status->bytes_received, received);
	}
}

Message
Socket::receive(const Wait &wait)
{
	pollfd readable = {fd, POLLIN, 0};
	std::optional<Message> message;

	if (begin_ < end_)
		message = take();
	for (; !message; message = take())
		wait.poll(&readable, 1);
	return std::move(*message);
}

void
Socket::cut() const
{
	shutdown(fd, SHUT_RDWR);
}

Address
Socket::local() const
{
	Address address;

	if (getsockname(fd, address.get(), &address.size) != 0)
		throw lost("could not get the connection's address", errno);
	return address;
}

Address
Socket::peer() const
{
	Address address;

	if (getpeername(fd, address.get(), &address.size) != 0)
		throw lost("could not get the connection's address", errno);
	return address;
}

} // namespace tippy::memnode
