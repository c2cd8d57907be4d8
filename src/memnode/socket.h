/*
 * socket.h
 *	  Messages over TCP, and waits that end.
 *
 * Whatever goes wrong with a connection is thrown as TIPPY_FAULT_UNREACHABLE,
 * and the connection is then of no further use.
 */
#ifndef TIPPY_MEMNODE_SOCKET_H
#define TIPPY_MEMNODE_SOCKET_H

#include <poll.h>
#include <sys/socket.h>

#include <chrono>
#include <functional>
#include <optional>

#include "memnode/remote.h"
#include "memnode/wire.h"

namespace tippy::memnode
{

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

/* How long an operation may take, from the making of this. */
class Wait
{
public:
	static constexpr Milliseconds endless = std::chrono::hours(24 * 365);

	/* "check" is called now and then, and ends the wait by throwing. */
	explicit Wait(Milliseconds limit, std::function<void()> check = nullptr);

	/* Return when one of the descriptors is ready. */
	void poll(pollfd *descriptors, size_t count) const;

	/* Sleep before another attempt.  Returns false if there is no time left for one. */
	bool pause() const;

private:
	Milliseconds limit_;
	Clock::time_point deadline_;
	std::function<void()> check_;
};

struct Address
{
	sockaddr_storage storage{};
	socklen_t size = sizeof(storage);

	/* From "host:port" or "[IPv6]:port".  Never empty. */
	static std::vector<Address> resolve(const std::string &text);

	sockaddr *get();
	Address with_port(uint16_t port) const;
	bool is_loopback() const;
	bool is_wildcard() const;
	std::string text() const;
};

/* Split "host:port" or "[IPv6]:port". */
bool split_address(const std::string &text, std::string *host, std::string *port);

/* Wakes a thread that polls. */
class Bell
{
public:
	Bell();
	Bell(const Bell &) = delete;
	Bell &operator=(const Bell &) = delete;
	~Bell();

	void ring() const;
	void silence() const;

	const int fd;
};

class Socket
{
public:
	/* Takes over a connected descriptor.  Larger frames than "most" are not taken in. */
	Socket(int descriptor, size_t most);
	Socket(const std::string &address, const Wait &wait);
	Socket(const Socket &) = delete;
	Socket &operator=(const Socket &) = delete;
	~Socket();

	void send(std::string_view frame, const Wait &wait);
	Message receive(const Wait &wait);

	/* A message, if a whole one has arrived. */
	std::optional<Message> take();

	template <typename Expected> Expected call(Message request, const Wait &wait)
	{
		send(encode(std::move(request)), wait);
		return expect<Expected>(receive(wait));
	}

	/* Any thread.  Ends the waits of both sides. */
	void cut() const;

	Address local() const;
	Address peer() const;

	const int fd;
	size_t most;
	TippyRemoteStatus *status = nullptr; /* where a server counts its bytes */

private:
	std::string input_;
	size_t begin_ = 0; /* of what has arrived and was not taken */
	size_t end_ = 0;
};

/* "what: " and the text of the error number. */
Failure lost(const std::string &what, int error);

/* The other side has ended the connection, which is nothing to log. */
Failure closed();
bool is_closed(const TippyEngineError &error);

Failure silence(Milliseconds limit);

/* Add to a counter that other processes share. */
inline void
count(uint64_t *counter, uint64_t amount = 1)
{
	__atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}

} // namespace tippy::memnode

#endif /* TIPPY_MEMNODE_SOCKET_H */
