/*
 * connection.cpp
 *	  A server's connection to its store on a memory node.
 */
#include "memnode/connection.h"
#include "memnode/secret.h"

namespace tippy::memnode
{

Node::Node(const TippyRemoteOptions &options, std::string store)
	: address(options.address), secret_file(options.secret_file), store(std::move(store)), timeout(options.timeout_ms),
	  status(options.status), is_interrupted(options.is_interrupted)
{
}

Failure
Node::blame(const Failure &failure) const
{
	std::string prefix = "memory node \"" + address + "\": ";
	std::string text = failure.what();

	return {failure.fault, text.compare(0, prefix.size(), prefix) == 0 ? text : prefix + text};
}

Wait
Node::interruptible(Milliseconds limit) const
{
	return Wait(limit,
				[asked = is_interrupted]
				{
					if (asked != nullptr && asked())
						throw Failure(TIPPY_FAULT_UNREACHABLE, "the wait was interrupted");
				});
}

Connection::Connection(const Node &node, const Wait &wait, bool create) : socket(node.address, wait)
{
	std::string secret = read_secret(node.secret_file);
	Hello hello = {node.store, create, random_token(), {}};

	socket.status = node.status;

	auto challenge = expect<Challenge>(socket.receive(wait));

	if (challenge.version != protocol)
		throw Failure(TIPPY_FAULT_VERSION, "it runs another version of tippy");
	hello.proof = prove(secret, Side::server, challenge, hello);
	if (!is_same(socket.call<Admitted>(hello, wait).proof, prove(secret, Side::node, challenge, hello)))
		throw Failure(TIPPY_FAULT_REFUSED, "it does not know the secret");

	socket.most = max_reply;
	incarnation = expect<Welcome>(socket.receive(wait)).incarnation;
}

void
Connection::upgrade(bool to_write, const Wait &wait)
{
	transport = ask_for_verbs(&socket, to_write, wait);
	count(transport->arrivals() >= 0 ? &socket.status->queue_pairs : &socket.status->tcp_connections);
}

} // namespace tippy::memnode

bool
tippy_remote_is_address(const char *text)
{
	TippyEngineError error;
	bool valid = false;

	tippy::guard(&error,
				 [&]
				 {
					 std::string host;
					 std::string port;

					 valid = tippy::memnode::split_address(text, &host, &port);
				 });
	return valid;
}
