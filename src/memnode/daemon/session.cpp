/*
 * session.cpp
 *	  Answer the requests of one connection, in a thread of its own.
 *
 * A request that fails gets a Refusal, and ends the connection.
 */
#include <unordered_map>
#include <utility>

#include "memnode/daemon/tenant.h"

namespace tippy::memnode
{

namespace
{

/* A compaction's ticket has the high half of the incarnation, so that another process knows it for a stranger. */
constexpr uint64_t ticket_mask = UINT32_MAX;

class Session
{
public:
	Session(Tenant *tenant, int descriptor)
		: tenant_(tenant), socket_(descriptor, max_request), transport_(tcp_transport(&socket_))
	{
	}

	Session(const Session &) = delete;
	Session &operator=(const Session &) = delete;
	~Session();

	void run();

private:
	void send(Message message);
	void serve();
	void serve_writer(const Feed &request);
	Progress progress(OpenStore *store) const;
	TippyEngine *engine() const;
	template <typename Call> Answer fill(size_t capacity, Call call) const;

	Message answer(const Put &piece);
	Message answer(const Listing &listing);
	Message answer(const Claim &claim);
	Message answer(const Turns &turns);
	Message answer(const Export &request);
	Message answer(const Fetch &piece);
	Message answer(const Look &request);
	Message answer(const Read &read);
	Message answer(const Get &get);
	Message answer(const Scan &scan);
	Message answer(const Measure &measure);
	Message answer(const Tables &request);
	Message answer(const Check &request);
	Message answer(const Compact &compact);
	Message answer(const Compacted &compacted);
	Message answer(const Stats &request);

	template <typename Other> Message answer(const Other & /* message */)
	{
		throw malformed("it is no request");
	}

	Tenant *const tenant_;
	Socket socket_;
	std::optional<Pin> pin_;
	std::optional<Writer> writer_;
	OpenStore *store_ = nullptr; /* once this is a reader or the writer */
	std::shared_ptr<const Edition> edition_;
	std::unordered_map<uint32_t, const Region *> granted_; /* by serial number */
	std::unique_ptr<Transport> transport_;
	bool upgraded_ = false;
};

/* The queue pair goes before the memory that it could read. */
Session::~Session()
{
	socket_.cut();
	transport_.reset();
	if (store_ != nullptr)
		store_->shelf.leave(&socket_);
	if (store_ != nullptr && writer_)
		store_->intake.detach(&*writer_);
}

void
Session::send(Message message)
{
	socket_.send(encode(std::move(message)), Wait(peer_timeout));
}

TippyEngine *
Session::engine() const
{
	return tenant_->open_store()->engine;
}

Message
Session::answer(const Put &piece)
{
	tenant_->put(piece);
	return Done();
}

Message
Session::answer(const Listing &listing)
{
	tenant_->import(listing);
	return Done();
}

Message
Session::answer(const Claim &claim)
{
	return Answer{0, tenant_->claim(claim)};
}

Message
Session::answer(const Turns &turns)
{
	tenant_->turn(turns);
	return Done();
}

Message
Session::answer(const Export & /* request */)
{
	if (!pin_)
		pin_.emplace();
	return tenant_->newest();
}

Message
Session::answer(const Fetch &piece)
{
	return Answer{0, tenant_->fetch(piece)};
}

Message
Session::answer(const Look & /* request */)
{
	Catalog catalog;

	store_ = tenant_->open_store();
	granted_.clear();
	edition_ = store_->shelf.lend(&socket_);
	for (const auto &[number, region] : edition_->regions)
	{
		catalog.tables.push_back({number, transport_->grant(region.get())});
		granted_[region->serial] = region.get();
	}
	return catalog;
}

Message
Session::answer(const Read &read)
{
	auto found = granted_.find(read.key);

	if (found == granted_.end() || read.address > found->second->size || read.size > found->second->size - read.address)
		throw malformed("it reads what was not granted");
	return Answer{0, std::string(found->second->data + read.address, read.size)};
}

/* Have a function of the engine fill an answer. */
template <typename Call>
Answer
Session::fill(size_t capacity, Call call) const
{
	std::unique_ptr<char[]> memory(new char[capacity]);
	TippyEngineBuffer out = {memory.get(), 0, capacity};

	succeed([&](auto *error) { return call(&out, error); });
	return {0, std::string(out.data, out.size)};
}

Message
Session::answer(const Get &get)
{
	return fill(get.capacity, [&](auto *out, auto *error)
				{ return tippy_engine_get(engine(), get.keys.data(), get.keys.size(), out, error); });
}

Message
Session::answer(const Scan &scan)
{
	bool more = false;
	Answer answer =
		fill(scan.capacity, [&](auto *out, auto *error)
			 { return tippy_engine_scan(engine(), scan.range.data(), scan.with_data, scan.limit, out, &more, error); });

	answer.number = more;
	return answer;
}

Message
Session::answer(const Measure &measure)
{
	const std::string &ranges = measure.ranges;

	return fill(count_entries(ranges) / 2 * sizeof(uint64_t), [&](auto *out, auto *error)
				{ return tippy_engine_measure(engine(), ranges.data(), ranges.size(), out, error); });
}

Message
Session::answer(const Tables & /* request */)
{
	std::shared_ptr<const Edition> edition = tenant_->open_store()->shelf.current();
	const char *bytes = reinterpret_cast<const char *>(edition->tables.data());

	return Answer{edition->generation, std::string(bytes, bytes + edition->tables.size() * sizeof(TippyTable))};
}

Message
Session::answer(const Check & /* request */)
{
	succeed([&](auto *error) { return tippy_engine_check(engine(), error); });
	return Answer();
}

Message
Session::answer(const Compact &compact)
{
	uint64_t ticket = 0;

	succeed([&](auto *error) { return tippy_engine_compact(engine(), compact.range.data(), &ticket, error); });
	return Answer{(tenant_->incarnation & ~ticket_mask) | ticket, {}};
}

Message
Session::answer(const Compacted &compacted)
{
	bool done = false;

	if (((compacted.ticket ^ tenant_->incarnation) & ~ticket_mask) != 0)
		throw Failure(TIPPY_FAULT_REFUSED, "it was restarted before the compaction had ended");
	succeed([&](auto *error)
			{ return tippy_engine_compacted(engine(), compacted.ticket & ticket_mask, &done, error); });
	return Answer{done, {}};
}

Message
Session::answer(const Stats & /* request */)
{
	TippyEngineStats stats = {};

	succeed([&](auto *error) { return tippy_engine_stats(engine(), &stats, error); });
	return Answer{0, std::string(reinterpret_cast<const char *>(&stats), sizeof(stats))};
}

Progress
Session::progress(OpenStore *store) const
{
	Progress progress = store->intake.progress();

	progress.generation = store->shelf.current()->generation;
	progress.resident_bytes = store->shelf.resident_bytes();
	tenant_->account.report(&progress);
	return progress;
}

void
Session::serve_writer(const Feed &request)
{
	store_ = tenant_->feed(request, &writer_.emplace(&socket_));
	tenant_->log("written by " + socket_.peer().text() + " over " + transport_->name());
	for (bool report = true;;)
	{
		pollfd ready[] = {{writer_->bell.fd, POLLIN, 0}, {socket_.fd, POLLIN, 0}, {transport_->arrivals(), POLLIN, 0}};
		bool spoke = false;

		for (std::optional<Message> message; (message = transport_->take()); spoke = true)
		{
			if (std::holds_alternative<Pulse>(*message))
				report = true;
			else
				store_->intake.push(&*writer_, expect<Batch>(std::move(*message)));
		}
		if (spoke)
			writer_->heard = Clock::now();
		if (report)
		{
			writer_->bell.silence();
			send(progress(store_));
		}
		Wait(peer_timeout - std::chrono::floor<Milliseconds>(Clock::now() - writer_->heard.load()))
			.poll(ready, std::size(ready));
		report = ready[0].revents != 0;
	}
}

void
Session::serve()
{
	send(Welcome{tenant_->incarnation});
	for (;;)
	{
		Message request = socket_.receive(Wait(Wait::endless));

		if (auto *feed = std::get_if<Feed>(&request))
			serve_writer(*feed);
		else if (auto *upgrade = std::get_if<Upgrade>(&request); upgrade == nullptr)
			send(std::visit([this](const auto &content) { return answer(content); }, request));
		else if (std::exchange(upgraded_, true))
			throw malformed("it asks for a second queue pair");
		else if (tenant_->settings.tcp_only)
			send(Done());
		else
			transport_ = offer_verbs(&socket_, upgrade->to_write, Wait(peer_timeout));
	}
}

void
Session::run()
{
	TippyEngineError error = {};
	TippyEngineError ignored;

	guard(&error, [this] { serve(); });
	if (is_closed(error))
		return;
	tenant_->log(error.message);
	guard(&ignored, [&] { send(Refusal{error.fault, error.message}); });
}

} // namespace

void
run_session(Tenant *tenant, int descriptor)
{
	TippyEngineError ignored;

	guard(&ignored, [&] { Session(tenant, descriptor).run(); });
}

} // namespace tippy::memnode
