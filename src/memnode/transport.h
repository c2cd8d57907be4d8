/*
 * transport.h
 *	  How batches and tables cross the network: by verbs, or by TCP.
 *
 * Every connection begins as a socket, which carries the greeting and all
 * requests, and whose end tells each side of the other's.  A transport adds the
 * two operations that move the data.  It belongs to one thread at a time.
 */
#ifndef TIPPY_MEMNODE_TRANSPORT_H
#define TIPPY_MEMNODE_TRANSPORT_H

#include <map>
#include <memory>
#include <mutex>

#include "memnode/socket.h"

namespace tippy::memnode
{

/* Pages of their own, so that registering them exposes nothing else. */
class Region
{
public:
	explicit Region(size_t size);
	Region(const Region &) = delete;
	Region &operator=(const Region &) = delete;
	~Region();

	char *const data;
	const size_t size;
	const uint32_t serial;

	/* For each device that may read it; ended before the pages are let go. */
	std::mutex mutex;
	std::map<const void *, std::shared_ptr<void>> registrations;
};

class Transport
{
public:
	virtual ~Transport() = default;

	/* "TCP", or "RDMA" and the device. */
	virtual std::string name() const = 0;

	/*
	 * The server's side.
	 */

	/* Start sending a batch.  The caller has at most batch_slots that the node has not acknowledged. */
	virtual void write(std::string_view frame, const Wait &wait) = 0;

	/* Copy a part of what the node has granted. */
	virtual void read(const Place &from, char *to, const Wait &wait) = 0;

	/*
	 * The node's side.
	 */

	/* Let the server read a region, for as long as both that and this transport exist. */
	virtual Place grant(Region *region) = 0;

	/* The next message or batch, if one has arrived.  If not, the socket or arrivals() tells of the next. */
	virtual std::optional<Message> take() = 0;
	virtual int arrivals() const = 0;
};

std::unique_ptr<Transport> tcp_transport(Socket *socket);

/* The name of the RDMA device that has this local address, or nothing. */
std::string rdma_device(const Address &address);

/*
 * The two sides of an Upgrade: the server sends it, and the node answers it.
 * Both get TCP unless both have a device.
 */
std::unique_ptr<Transport> ask_for_verbs(Socket *socket, bool to_write, const Wait &wait);
std::unique_ptr<Transport> offer_verbs(Socket *socket, bool to_write, const Wait &wait);

} // namespace tippy::memnode

#endif /* TIPPY_MEMNODE_TRANSPORT_H */
