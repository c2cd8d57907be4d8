/*
 * gate.cpp
 *	  The daemon's first process: it listens, checks the secret, and starts the stores' processes.
 *
 * It has one thread, so that it can fork, and never waits for any one peer.  A
 * stranger can make it hold no more than a greeting, for no longer than the timeout.
 */
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <list>

#include "memnode/daemon/daemon.h"
#include "memnode/secret.h"

namespace tippy::memnode
{

namespace
{

constexpr size_t max_callers = 512;
constexpr Milliseconds at_once{0};

/* One byte, and a descriptor with it. */
struct Parcel
{
	Parcel()
	{
		header.msg_iov = &content;
		header.msg_iovlen = 1;
		header.msg_control = control;
		header.msg_controllen = sizeof(control);
	}

	char byte = 0;
	iovec content = {&byte, 1};
	alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
	msghdr header = {};
};

/* A connection that has yet to say Hello. */
struct Caller
{
	Caller(int descriptor, const Address &address) : socket(descriptor, max_greeting), address(address)
	{
	}

	Socket socket;
	const Address address;
	const Challenge challenge = {protocol, random_token()};
	const Clock::time_point deadline = Clock::now() + peer_timeout;
};

struct Child
{
	std::string store;
	pid_t pid = 0; /* zero for a free line of the ledger */
	int channel = -1;
};

class Gate
{
public:
	explicit Gate(const Settings &settings);
	Gate(const Gate &) = delete;
	Gate &operator=(const Gate &) = delete;
	~Gate();

	std::optional<Assignment> run();

private:
	int listen_on(Address address);
	void accept_from(int listener);
	bool greet(Caller *caller);
	Child *find_child(const Hello &hello);
	bool take_signals();
	void stop_children();

	const Settings &settings_;
	Ledger *ledger_ = nullptr;
	int signals_ = -1;
	std::vector<int> listeners_;
	std::list<Caller> callers_; /* oldest first */
	std::vector<Child> children_{max_stores};
	std::optional<Assignment> assignment_; /* in a child */
};

sigset_t
watched_signals()
{
	sigset_t set;

	sigemptyset(&set);
	for (int number : {SIGCHLD, SIGINT, SIGQUIT, SIGTERM})
		sigaddset(&set, number);
	return set;
}

Gate::Gate(const Settings &settings) : settings_(settings)
{
	void *shared = mmap(nullptr, sizeof(Ledger), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	sigset_t watched = watched_signals();
	int error = 0;

	if (shared == MAP_FAILED)
		throw std::bad_alloc();
	ledger_ = new (shared) Ledger();
	sigprocmask(SIG_BLOCK, &watched, nullptr);
	signals_ = signalfd(-1, &watched, SFD_NONBLOCK);
	if (signals_ < 0)
		throw lost("could not watch signals", errno);

	/* A name such as "localhost" may have an address of a kind that the machine lacks. */
	for (const Address &address : settings.addresses)
		if ((error = listen_on(address)) != 0 && error != EADDRNOTAVAIL && error != EAFNOSUPPORT)
			throw lost("could not listen on " + address.text(), error);
	if (listeners_.empty())
		throw lost("could not listen on " + settings.addresses.back().text(), error);
}

Gate::~Gate()
{
	close(signals_);
	for (int listener : listeners_)
		close(listener);
	for (const Child &child : children_)
		if (child.pid != 0)
			close(child.channel);
}

/* The verbs libraries are not fit to be inherited, so the gate asks them in a process that then ends. */
void
announce(const Settings &settings, const Address &address)
{
	pid_t pid = fork();

	if (pid != 0)
	{
		waitpid(pid, nullptr, 0);
		return;
	}

	std::string device = settings.tcp_only ? "" : rdma_device(address);
	std::string transport = device.empty() ? "TCP" : "RDMA on " + device;
	rlimit locked = {};

	if (!settings.tcp_only && address.is_wildcard())
		transport = "RDMA where an address has a device, and TCP otherwise";
	if (!device.empty() && geteuid() != 0 && getrlimit(RLIMIT_MEMLOCK, &locked) == 0 &&
		locked.rlim_cur < settings.memory_per_store)
		log("only " + megabytes(locked.rlim_cur) + " of a store can be registered for RDMA: raise \"ulimit -l\"");
	log("listening on " + address.text() + " with " + megabytes(settings.memory) + ", using " + transport);
	_exit(EXIT_SUCCESS);
}

/* Returns the number of the error, or zero. */
int
Gate::listen_on(Address address)
{
	const int on = 1;
	int listener = socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK, 0);

	if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
		bind(listener, address.get(), address.size) != 0 || listen(listener, SOMAXCONN) != 0)
	{
		int error = errno;

		close(listener);
		return error;
	}
	listeners_.push_back(listener);
	announce(settings_, address);
	return 0;
}

void
Gate::accept_from(int listener)
{
	Address address;
	int descriptor = accept4(listener, address.get(), &address.size, SOCK_NONBLOCK);

	if (!callers_.empty() && (callers_.size() == max_callers || (descriptor < 0 && errno == EMFILE)))
		callers_.pop_front();
	if (descriptor < 0)
		return;

	Caller &caller = callers_.emplace_back(descriptor, address);
	TippyEngineError error;

	if (!guard(&error, [&] { caller.socket.send(encode(caller.challenge), Wait(at_once)); }))
		callers_.pop_back();
}

/* Returns nothing in the child, if it had to start one. */
Child *
Gate::find_child(const Hello &hello)
{
	auto serves = [&](const Child &child) { return child.pid != 0 && child.store == hello.store; };
	auto child = std::find_if(children_.begin(), children_.end(), serves);
	bool is_new = access(hello.store.c_str(), F_OK) != 0;
	pid_t gate = getpid();
	int ends[2];

	if (child != children_.end())
		return &*child;
	if (is_new && !hello.create)
		throw Failure(TIPPY_FAULT_REFUSED, "directory \"" + settings_.directory + "\" has no store " + hello.store);
	child = std::find_if(children_.begin(), children_.end(), [](const Child &other) { return other.pid == 0; });
	if (child == children_.end())
		throw Failure(TIPPY_FAULT_REFUSED, "it serves " + std::to_string(max_stores) + " stores already");
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends) != 0)
		throw lost("could not create a socket", errno);

	pid_t pid = fork();
	int error = errno;

	close(ends[pid == 0 ? 0 : 1]);
	if (pid < 0)
	{
		close(ends[0]);
		throw lost("could not start a process", error);
	}
	if (pid > 0)
		return &(*child = {hello.store, pid, ends[0]});

	sigset_t watched = watched_signals();

	if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != gate)
		_exit(EXIT_FAILURE);
	sigprocmask(SIG_UNBLOCK, &watched, nullptr);
	assignment_ = {hello.store, is_new, ends[1], ledger_, static_cast<size_t>(child - children_.begin())};
	return nullptr;
}

/* Returns whether the gate has finished with the caller. */
bool
Gate::greet(Caller *caller)
{
	TippyEngineError error;
	bool finished = true;
	auto admit = [&]
	{
		std::optional<Message> message = caller->socket.take();

		finished = message.has_value();
		if (!finished)
			return;

		auto *hello = std::get_if<Hello>(&*message);

		if (hello == nullptr)
			throw malformed("it is no greeting");
		if (!is_same(hello->proof, prove(settings_.secret, Side::server, caller->challenge, *hello)))
			throw Failure(TIPPY_FAULT_REFUSED, settings_.secret.empty() ? "the server has a secret, and the node none" :
																		  "the secret is wrong or missing");
		if (Child *child = find_child(*hello))
		{
			Admitted admitted = {prove(settings_.secret, Side::node, caller->challenge, *hello)};

			/* If the process has just ended, the server tries again. */
			caller->socket.send(encode(admitted), Wait(at_once));
			send_descriptor(child->channel, caller->socket.fd);
		}
	};

	if (guard(&error, admit))
		return finished;
	if (!is_closed(error))
		log("refused " + caller->address.text() + ": " + error.message);

	Refusal refusal = {error.fault, error.message};

	guard(&error, [&] { caller->socket.send(encode(refusal), Wait(at_once)); });
	return true;
}

/* Returns false if one of them says to stop. */
bool
Gate::take_signals()
{
	signalfd_siginfo signal;
	int status = 0;

	while (read(signals_, &signal, sizeof(signal)) > 0)
		if (signal.ssi_signo != SIGCHLD)
			return false;
	for (size_t line = 0; line < max_stores; line++)
	{
		Child &child = children_[line];

		if (child.pid == 0 || waitpid(child.pid, &status, WNOHANG) != child.pid)
			continue;
		if (WIFSIGNALED(status))
			log("the process of store " + child.store + " was terminated by signal " +
				std::to_string(WTERMSIG(status)));
		close(child.channel);
		child = Child();
		ledger_->lines[line].used = ledger_->lines[line].buffers = ledger_->lines[line].needed = 0;
	}
	return true;
}

void
Gate::stop_children()
{
	for (const Child &child : children_)
		if (child.pid != 0 && kill(child.pid, SIGKILL) == 0)
			waitpid(child.pid, nullptr, 0);
	log("stopped");
}

std::optional<Assignment>
Gate::run()
{
	for (;;)
	{
		std::vector<pollfd> ready = {{signals_, POLLIN, 0}};

		for (int listener : listeners_)
			ready.push_back({listener, POLLIN, 0});
		for (const Caller &caller : callers_)
			ready.push_back({caller.socket.fd, POLLIN, 0});
		poll(ready.data(), ready.size(), callers_.empty() ? -1 : static_cast<int>(peer_timeout.count() / 10));

		if (ready[0].revents != 0 && !take_signals())
		{
			stop_children();
			return std::nullopt;
		}

		const pollfd *next = ready.data() + 1 + listeners_.size();

		for (auto caller = callers_.begin(); caller != callers_.end() && !assignment_; next++)
		{
			bool finished = (next->revents != 0 && greet(&*caller)) || Clock::now() > caller->deadline;

			caller = finished ? callers_.erase(caller) : std::next(caller);
		}
		if (assignment_)
			return assignment_;
		for (size_t i = 0; i < listeners_.size(); i++)
			if (ready[1 + i].revents != 0)
				accept_from(listeners_[i]);
	}
}

} // namespace

std::optional<Assignment>
run_gate(const Settings &settings)
{
	return Gate(settings).run();
}

bool
send_descriptor(int channel, int descriptor)
{
	Parcel parcel;
	cmsghdr *control = CMSG_FIRSTHDR(&parcel.header);

	control->cmsg_len = CMSG_LEN(sizeof(int));
	control->cmsg_level = SOL_SOCKET;
	control->cmsg_type = SCM_RIGHTS;
	memcpy(CMSG_DATA(control), &descriptor, sizeof(int));
	return sendmsg(channel, &parcel.header, MSG_NOSIGNAL) > 0;
}

int
receive_descriptor(int channel)
{
	Parcel parcel;
	int descriptor = -1;

	if (recvmsg(channel, &parcel.header, 0) > 0 && CMSG_FIRSTHDR(&parcel.header) != nullptr)
		memcpy(&descriptor, CMSG_DATA(CMSG_FIRSTHDR(&parcel.header)), sizeof(int));
	return descriptor;
}

} // namespace tippy::memnode
