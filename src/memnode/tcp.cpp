/*
 * tcp.cpp
 *	  The transport for machines without an RDMA device: all goes through the socket.
 */
#include "memnode/transport.h"

namespace tippy::memnode
{

namespace
{

class Tcp : public Transport
{
public:
	explicit Tcp(Socket *socket) : socket_(socket)
	{
	}

	std::string name() const override
	{
		return "TCP";
	}

	void write(std::string_view frame, const Wait &wait) override
	{
		socket_->send(frame, wait);
	}

	void read(const Place &from, char *to, const Wait &wait) override
	{
		auto answer = socket_->call<Answer>(Read{from.address, from.key, static_cast<uint32_t>(from.size)}, wait);

		if (answer.bytes.size() != from.size)
			throw malformed("a read is of the wrong size");
		answer.bytes.copy(to, from.size);
	}

	/* Whoever answers a Read finds the region by its key. */
	Place grant(Region *region) override
	{
		return {0, region->size, region->serial};
	}

	std::optional<Message> take() override
	{
		return socket_->take();
	}

	int arrivals() const override
	{
		return -1;
	}

private:
	Socket *const socket_;
};

} // namespace

std::unique_ptr<Transport>
tcp_transport(Socket *socket)
{
	return std::make_unique<Tcp>(socket);
}

} // namespace tippy::memnode
