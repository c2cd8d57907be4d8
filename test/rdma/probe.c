/*
 * probe.c
 *	  Try one RDMA operation on a memory node, whether or not it was granted.
 *
 * Usage: rdma-probe HOST PORT PASSWORD
 *
 * It prints "connected" or "rejected", reads "read|write ADDRESS KEY SIZE", and prints how that ended.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdma/rdma_verbs.h>

#define TIMEOUT_S 60

static void
require(int condition, const char *action)
{
	if (condition)
		return;
	perror(action);
	exit(1);
}

int
main(int count, char **arguments)
{
	static char buffer[4096];
	struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP};
	struct rdma_addrinfo *address;
	struct ibv_qp_init_attr attributes = {.cap = {1, 1, 1, 1}, .sq_sig_all = 1};
	struct rdma_conn_param parameters = {.initiator_depth = 1, .retry_count = 3};
	struct rdma_cm_id *id;
	struct ibv_mr *memory;
	struct ibv_qp_attr agreed;
	struct ibv_wc completion;
	char line[100];
	char *rest;
	uint64_t remote;
	uint32_t key;
	size_t size;

	alarm(TIMEOUT_S);
	require(count == 4, "usage");
	require(rdma_getaddrinfo(arguments[1], arguments[2], &hints, &address) == 0, "resolve");
	require(rdma_create_ep(&id, address, NULL, &attributes) == 0, "create a queue pair");
	require((memory = rdma_reg_msgs(id, buffer, sizeof(buffer))) != NULL, "register");

	parameters.private_data = arguments[3];
	parameters.private_data_len = strlen(arguments[3]);
	if (rdma_connect(id, &parameters) != 0)
		return puts("rejected") < 0;
	require(puts("connected") >= 0 && fflush(stdout) == 0, "print");

	require(fgets(line, sizeof(line), stdin) != NULL && (rest = strchr(line, ' ')) != NULL, "read the operation");
	remote = strtoull(rest, &rest, 10);
	key = strtoul(rest, &rest, 10);
	size = strtoul(rest, &rest, 10);

	/* Such a read would wait for ever to be sent. */
	require(ibv_query_qp(id->qp, &agreed, IBV_QP_MAX_QP_RD_ATOMIC, &attributes) == 0, "query the queue pair");
	if (line[0] == 'r' && agreed.max_rd_atomic == 0)
		return puts("remote end takes no reads") < 0;
	require((line[0] == 'r' ? rdma_post_read : rdma_post_write)(id, NULL, buffer, size, memory, 0, remote, key) == 0,
			"post");
	require(rdma_get_send_comp(id, &completion) == 1, "complete");
	return puts(ibv_wc_status_str(completion.status)) < 0;
}
