/*
 * verbs.cpp
 *	  The transport over libibverbs and librdmacm.
 *
 * A connection that has passed the greeting may ask for one reliable queue
 * pair.  The node listens for it on a port of its own, and accepts only the
 * request that repeats the password which it sent over the socket.
 *
 * A reader's queue pair is in the protection domain of the store's tables,
 * which are registered for remote reads alone.  A writer's has a domain to
 * itself, with nothing in it but its slots, for remote writes alone.  The server
 * grants the node nothing.
 *
 * A batch is an RDMA WRITE to the next slot, with its size as immediate data.
 *
 * An operation on a dead peer may never complete, and rdma_disconnect() may
 * block.  So every wait also watches the socket, and queue pairs are destroyed
 * without a farewell.
 */
#include <arpa/inet.h>
#include <fcntl.h>

#include <rdma/rdma_cma.h>

#include "memnode/secret.h"
#include "memnode/transport.h"

namespace tippy::memnode
{

namespace
{

constexpr int queue_depth = 2 * batch_slots;
constexpr size_t read_buffer_size = size_t{256} * 1024;
constexpr int resolve_timeout_ms = 2000;
constexpr uint8_t most_retries = 7;

/* A read takes a few microseconds, far less than sleeping and being woken. */
constexpr int polls_before_sleep = 200;

template <auto Destroy> struct Destroyer
{
	template <typename Object> void operator()(Object *object) const
	{
		Destroy(object);
	}
};

using EventChannel = std::unique_ptr<rdma_event_channel, Destroyer<rdma_destroy_event_channel>>;
using Identifier = std::unique_ptr<rdma_cm_id, Destroyer<rdma_destroy_id>>;
using Event = std::unique_ptr<rdma_cm_event, Destroyer<rdma_ack_cm_event>>;
using CompletionChannel = std::unique_ptr<ibv_comp_channel, Destroyer<ibv_destroy_comp_channel>>;
using CompletionQueue = std::unique_ptr<ibv_cq, Destroyer<ibv_destroy_cq>>;
using Registration = std::unique_ptr<ibv_mr, Destroyer<ibv_dereg_mr>>;
using Domain = std::shared_ptr<ibv_pd>;

template <typename Object>
Object *
made(Object *object, const char *action)
{
	if (object == nullptr)
		throw lost(std::string("could not ") + action, errno);
	return object;
}

/* librdmacm returns -1 and sets errno; libibverbs returns the error. */
void
check(int result, const char *action)
{
	if (result != 0)
		throw lost(std::string("could not ") + action, result > 0 ? result : errno);
}

Domain
new_domain(ibv_context *device)
{
	return {made(ibv_alloc_pd(device), "allocate a protection domain"), ibv_dealloc_pd};
}

/* The process serves one store, so all its readers may see all its tables. */
Domain
tables_domain(ibv_context *device)
{
	static std::mutex mutex;
	static std::map<ibv_context *, Domain> domains;
	std::lock_guard lock(mutex);
	Domain &domain = domains[device];

	if (!domain)
		domain = new_domain(device);
	return domain;
}

Registration
register_region(const Domain &domain, const Region &region, int access)
{
	return Registration(made(ibv_reg_mr(domain.get(), region.data, region.size, access),
							 "register memory for RDMA (is \"ulimit -l\" high enough?)"));
}

/* An identifier that is bound to a local address and a free port. */
struct Endpoint
{
	explicit Endpoint(const Address &address) : events(rdma_create_event_channel())
	{
		rdma_cm_id *created = nullptr;

		if (!events || rdma_create_id(events.get(), &created, nullptr, RDMA_PS_TCP) != 0)
			return;
		id.reset(created);
		if (rdma_bind_addr(created, address.with_port(0).get()) == 0)
			device = created->verbs;
	}

	EventChannel events;
	Identifier id;
	ibv_context *device = nullptr; /* if the address has one */
};

class Verbs : public Transport
{
public:
	Verbs(Socket *socket, Endpoint endpoint) : socket_(socket), endpoint_(std::move(endpoint))
	{
	}

	~Verbs() override
	{
		/* First, so that the other side reaches nothing of what goes next. */
		if (id_ && id_->qp != nullptr)
			rdma_destroy_qp(id_.get());
	}

	void connect(const Offer &offer, bool to_write, const Wait &wait);
	void accept(bool to_write, const Wait &wait);

	std::string name() const override
	{
		return std::string("RDMA on ") + ibv_get_device_name(endpoint_.device->device);
	}

	void write(std::string_view frame, const Wait &wait) override;
	void read(const Place &from, char *to, const Wait &wait) override;
	Place grant(Region *region) override;
	std::optional<Message> take() override;

	int arrivals() const override
	{
		return completions_->fd;
	}

private:
	void await_descriptor(int fd, const Wait &wait) const;
	Event await_event(rdma_cm_event_type type, const Wait &wait) const;
	void create_queue_pair(Domain domain);
	void create_buffer(size_t size, int access);
	void post(ibv_wr_opcode operation, const char *local, const Place &remote);
	void post_receive();
	bool poll(ibv_wc *completion);
	bool poll_or_arm(ibv_wc *completion);
	void await_completion(const Wait &wait);

	Socket *const socket_;
	Endpoint endpoint_;
	Identifier id_;
	Domain domain_;
	CompletionChannel completions_;
	CompletionQueue queue_;
	std::optional<Region> buffer_;
	Registration registration_;
	Place slots_;		   /* the node's, on the server */
	uint64_t batches_ = 0; /* written or taken */
	int posted_ = 0;	   /* and not yet seen to complete */
};

void
Verbs::await_descriptor(int fd, const Wait &wait) const
{
	pollfd ready[] = {{fd, POLLIN, 0}, {socket_->fd, POLLRDHUP, 0}};

	wait.poll(ready, std::size(ready));
	if (ready[0].revents == 0)
		throw closed();
}

Event
Verbs::await_event(rdma_cm_event_type type, const Wait &wait) const
{
	rdma_cm_event *got = nullptr;

	await_descriptor(endpoint_.events->fd, wait);
	check(rdma_get_cm_event(endpoint_.events.get(), &got), "get an RDMA event");

	Event event(got);

	if (event->event != type)
		throw Failure(TIPPY_FAULT_UNREACHABLE,
					  std::string("could not connect by RDMA: ") + rdma_event_str(event->event));
	return event;
}

void
Verbs::create_queue_pair(Domain domain)
{
	ibv_qp_init_attr attributes{};

	domain_ = std::move(domain);
	completions_.reset(made(ibv_create_comp_channel(id_->verbs), "create a completion channel"));
	check(fcntl(completions_->fd, F_SETFL, O_NONBLOCK), "set up a completion channel");
	queue_.reset(
		made(ibv_create_cq(id_->verbs, queue_depth, nullptr, completions_.get(), 0), "create a completion queue"));

	attributes.send_cq = attributes.recv_cq = queue_.get();
	attributes.cap = {queue_depth, queue_depth, 1, 1, 0};
	attributes.qp_type = IBV_QPT_RC;
	attributes.sq_sig_all = 1;
	check(rdma_create_qp(id_.get(), domain_.get(), &attributes), "create a queue pair");
}

void
Verbs::create_buffer(size_t size, int access)
{
	registration_ = register_region(domain_, buffer_.emplace(size), access);
}

void
Verbs::connect(const Offer &offer, bool to_write, const Wait &wait)
{
	rdma_conn_param parameters{};

	id_ = std::move(endpoint_.id);
	check(rdma_resolve_addr(id_.get(), nullptr, socket_->peer().with_port(offer.port).get(), resolve_timeout_ms),
		  "resolve an RDMA address");
	await_event(RDMA_CM_EVENT_ADDR_RESOLVED, wait);
	check(rdma_resolve_route(id_.get(), resolve_timeout_ms), "resolve an RDMA route");
	await_event(RDMA_CM_EVENT_ROUTE_RESOLVED, wait);

	create_queue_pair(new_domain(id_->verbs));
	create_buffer(to_write ? batch_slots * batch_slot_size : read_buffer_size, IBV_ACCESS_LOCAL_WRITE);

	parameters.private_data = offer.password.data();
	parameters.private_data_len = offer.password.size();
	parameters.initiator_depth = to_write ? 0 : 1;
	parameters.retry_count = parameters.rnr_retry_count = most_retries;
	check(rdma_connect(id_.get(), &parameters), "connect by RDMA");
	await_event(RDMA_CM_EVENT_ESTABLISHED, wait);

	slots_ = expect<Place>(socket_->receive(wait));
}

void
Verbs::accept(bool to_write, const Wait &wait)
{
	Offer offer = {ntohs(rdma_get_src_port(endpoint_.id.get())), random_token()};
	rdma_conn_param parameters{};
	Place slots;

	check(rdma_listen(endpoint_.id.get(), 1), "listen for RDMA");
	socket_->send(encode(offer), wait);
	while (!id_)
	{
		Identifier caller; /* outlives its event, as it must */
		Event request = await_event(RDMA_CM_EVENT_CONNECT_REQUEST, wait);
		const rdma_conn_param &asked = request->param.conn;

		caller.reset(request->id);
		if (asked.private_data_len >= token_length &&
			is_same({static_cast<const char *>(asked.private_data), token_length}, offer.password))
			id_ = std::move(caller);
		else
			rdma_reject(caller.get(), nullptr, 0);
	}
	endpoint_.id.reset();

	create_queue_pair(to_write ? new_domain(id_->verbs) : tables_domain(id_->verbs));
	if (to_write)
	{
		create_buffer(batch_slots * batch_slot_size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
		slots = {reinterpret_cast<uintptr_t>(buffer_->data), buffer_->size, registration_->rkey};
		for (size_t i = 0; i < batch_slots; i++)
			post_receive();
	}
	parameters.responder_resources = to_write ? 0 : 1;
	parameters.rnr_retry_count = most_retries;
	check(rdma_accept(id_.get(), &parameters), "accept an RDMA connection");
	await_event(RDMA_CM_EVENT_ESTABLISHED, wait);
	socket_->send(encode(slots), wait);
}

void
Verbs::post(ibv_wr_opcode operation, const char *local, const Place &remote)
{
	ibv_sge piece = {reinterpret_cast<uintptr_t>(local), static_cast<uint32_t>(remote.size), registration_->lkey};
	ibv_send_wr request{};
	ibv_send_wr *refused = nullptr;

	request.opcode = operation;
	request.sg_list = &piece;
	request.num_sge = 1;
	request.imm_data = htonl(piece.length);
	request.wr.rdma.remote_addr = remote.address;
	request.wr.rdma.rkey = remote.key;
	check(ibv_post_send(id_->qp, &request, &refused), "post an RDMA operation");
	posted_++;
}

/* Immediate data uses up a receive, but none of its memory. */
void
Verbs::post_receive()
{
	ibv_recv_wr request{};
	ibv_recv_wr *refused = nullptr;

	check(ibv_post_recv(id_->qp, &request, &refused), "post an RDMA receive");
}

bool
Verbs::poll(ibv_wc *completion)
{
	int found = ibv_poll_cq(queue_.get(), 1, completion);

	if (found < 0)
		throw Failure(TIPPY_FAULT_UNREACHABLE, "could not poll a completion queue");
	if (found > 0 && completion->status != IBV_WC_SUCCESS)
		throw Failure(TIPPY_FAULT_UNREACHABLE,
					  std::string("an RDMA operation failed: ") + ibv_wc_status_str(completion->status));
	return found > 0;
}

/* After false, the next completion makes arrivals() readable. */
bool
Verbs::poll_or_arm(ibv_wc *completion)
{
	ibv_cq *queue = nullptr;
	void *context = nullptr;

	if (poll(completion))
		return true;
	while (ibv_get_cq_event(completions_.get(), &queue, &context) == 0)
		ibv_ack_cq_events(queue, 1);
	check(ibv_req_notify_cq(queue_.get(), 0), "arm a completion queue");
	return poll(completion);
}

void
Verbs::await_completion(const Wait &wait)
{
	ibv_wc completion;
	bool done = false;

	for (int i = 0; i < polls_before_sleep && !done; i++)
		done = poll(&completion);
	while (!done && !poll_or_arm(&completion))
		await_descriptor(completions_->fd, wait);
	posted_--;
}

void
Verbs::write(std::string_view frame, const Wait &wait)
{
	size_t offset = batches_++ % batch_slots * batch_slot_size;

	/* The slot's last write has been acknowledged, so this hardly ever waits. */
	while (posted_ >= static_cast<int>(batch_slots))
		await_completion(wait);
	frame.copy(buffer_->data + offset, batch_slot_size);
	post(IBV_WR_RDMA_WRITE_WITH_IMM, buffer_->data + offset, {slots_.address + offset, frame.size(), slots_.key});
	count(&socket_->status->bytes_sent, frame.size());
}

void
Verbs::read(const Place &from, char *to, const Wait &wait)
{
	for (uint64_t done = 0; done < from.size; done += buffer_->size)
	{
		Place piece = {from.address + done, std::min<uint64_t>(from.size - done, buffer_->size), from.key};

		post(IBV_WR_RDMA_READ, buffer_->data, piece);
		await_completion(wait);
		memcpy(to + done, buffer_->data, piece.size);
	}
	count(&socket_->status->bytes_received, from.size);
}

Place
Verbs::grant(Region *region)
{
	if (buffer_)
		throw malformed("a writer asks for tables");

	std::lock_guard lock(region->mutex);
	std::shared_ptr<void> &registration = region->registrations[domain_.get()];

	if (!registration)
		registration = register_region(domain_, *region, IBV_ACCESS_REMOTE_READ);
	return {reinterpret_cast<uintptr_t>(region->data), region->size, static_cast<ibv_mr *>(registration.get())->rkey};
}

std::optional<Message>
Verbs::take()
{
	ibv_wc completion;

	if (!buffer_ || !poll_or_arm(&completion))
		return socket_->take();
	if (completion.opcode != IBV_WC_RECV_RDMA_WITH_IMM || ntohl(completion.imm_data) > batch_slot_size)
		throw malformed("a write is of the wrong kind or size");

	/* A copy, since the other side can still write to the slot. */
	std::string frame(buffer_->data + batches_++ % batch_slots * batch_slot_size, ntohl(completion.imm_data));

	post_receive();
	return decode(frame);
}

} // namespace

std::string
rdma_device(const Address &address)
{
	Endpoint endpoint(address);

	return endpoint.device != nullptr ? ibv_get_device_name(endpoint.device->device) : "";
}

std::unique_ptr<Transport>
ask_for_verbs(Socket *socket, bool to_write, const Wait &wait)
{
	Endpoint endpoint(socket->local());

	if (endpoint.device == nullptr)
		return tcp_transport(socket);
	socket->send(encode(Upgrade{to_write}), wait);

	Message answer = socket->receive(wait);

	if (std::holds_alternative<Done>(answer))
		return tcp_transport(socket);

	auto verbs = std::make_unique<Verbs>(socket, std::move(endpoint));

	verbs->connect(expect<Offer>(std::move(answer)), to_write, wait);
	return verbs;
}

std::unique_ptr<Transport>
offer_verbs(Socket *socket, bool to_write, const Wait &wait)
{
	Endpoint endpoint(socket->local());

	if (endpoint.device == nullptr)
	{
		socket->send(encode(Done()), wait);
		return tcp_transport(socket);
	}

	auto verbs = std::make_unique<Verbs>(socket, std::move(endpoint));

	verbs->accept(to_write, wait);
	return verbs;
}

} // namespace tippy::memnode
