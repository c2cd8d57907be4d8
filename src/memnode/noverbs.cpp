/*
 * noverbs.cpp
 *	  What a build without libibverbs and librdmacm has instead of verbs.cpp.
 */
#include "memnode/transport.h"

namespace tippy::memnode
{

std::string
rdma_device(const Address & /* address */)
{
	return {};
}

std::unique_ptr<Transport>
ask_for_verbs(Socket *socket, bool /* to_write */, const Wait & /* wait */)
{
	return tcp_transport(socket);
}

std::unique_ptr<Transport>
offer_verbs(Socket *socket, bool /* to_write */, const Wait &wait)
{
	socket->send(encode(Done()), wait);
	return tcp_transport(socket);
}

} // namespace tippy::memnode
