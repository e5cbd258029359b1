/*
 * datpeer PROVIDER: a uDAPL program that a test steers. It reads a command from
 * each line of its input and answers with one line. Bytes are written in
 * hexadecimal, and any failure ends it with status 1.
 *
 *   rc, ud                       replace the endpoint with a new one
 *   listen QUALIFIER             start listening
 *   request                      wait for a request, and print its private data
 *   accept [DATA], reject [DATA] answer that request
 *   connect QUALIFIER IP [DATA]  start connecting
 *   disconnect                   start disconnecting
 *   event                        wait for a connection event, and print it
 *   send DATA                    send a message, or a datagram to the last peer, and wait for its completion
 *   receive                      wait for a message, and print it
 *   echo                         return every message, and print how many came
 */
#include <arpa/inet.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <dat2/udat.h>
#include <dat2/dat_ib_extensions.h>

enum { MAX_MESSAGE = 4096, QUEUE = 16 };

static FILE *answers;
static DAT_IA_HANDLE adapter;
static DAT_PZ_HANDLE zone;
static DAT_EVD_HANDLE requests, connections, sends, receives;
static DAT_EP_HANDLE endpoint;
static DAT_CR_HANDLE request;
static DAT_IB_ADDR_HANDLE datagram_peer;
static DAT_LMR_CONTEXT key;
static struct { unsigned char in[MAX_MESSAGE], out[MAX_MESSAGE]; } memory;

static void fail(const char *what, const char *why)
{
	fprintf(stderr, "datpeer: %s: %s\n", what, why);
	exit(1);
}

static void check(DAT_RETURN status, const char *call)
{
	const char *major = "unknown error", *minor;

	if (status != DAT_SUCCESS) {
		dat_strerror(status, &major, &minor);
		fail(call, major);
	}
}

#define MUST(call) check(call, #call)

static const char *word(void)
{
	const char *next = strtok(NULL, " \n");

	return next ? next : "";
}

/* Decodes the next word into memory.out, and returns its length. */
static int take_bytes(void)
{
	const char *text = word();
	int n = 0;

	for (; *text; text += 2) {
		char digits[] = { text[0], text[1], 0 };

		if (!text[1] || n == MAX_MESSAGE)
			fail("bytes", "odd or too long");
		memory.out[n++] = strtoul(digits, NULL, 16);
	}
	return n;
}

static void print_bytes(const char *label, const unsigned char *data, int n)
{
	fprintf(answers, "%s ", label);
	for (int i = 0; i < n; i++)
		fprintf(answers, "%02x", data[i]);
}

static DAT_EVENT next_event(DAT_EVD_HANDLE queue)
{
	DAT_EVENT event;
	DAT_COUNT more;

	MUST(dat_evd_wait(queue, DAT_TIMEOUT_INFINITE, 1, &event, &more));
	return event;
}

static void open_adapter(char *provider)
{
	DAT_EVD_HANDLE errors = DAT_HANDLE_NULL;
	DAT_REGION_DESCRIPTION region = { .for_va = &memory };
	DAT_LMR_HANDLE lmr;
	DAT_RMR_CONTEXT remote_key;
	DAT_VLEN length;
	DAT_VADDR address;

	MUST(dat_ia_open(provider, QUEUE, &errors, &adapter));
	MUST(dat_pz_create(adapter, &zone));
	MUST(dat_evd_create(adapter, QUEUE, NULL, DAT_EVD_CR_FLAG, &requests));
	MUST(dat_evd_create(adapter, QUEUE, NULL, DAT_EVD_CONNECTION_FLAG, &connections));
	MUST(dat_lmr_create(adapter, DAT_MEM_TYPE_VIRTUAL, region, sizeof memory, zone,
			    DAT_MEM_PRIV_LOCAL_READ_FLAG | DAT_MEM_PRIV_LOCAL_WRITE_FLAG,
			    DAT_VA_TYPE_VA, &lmr, &key, &remote_key, &length, &address));
}

static DAT_LMR_TRIPLET segment(unsigned char *data, int n)
{
	return (DAT_LMR_TRIPLET){ .virtual_address = (uintptr_t)data, .segment_length = n, .lmr_context = key };
}

static void post_receive(void)
{
	DAT_LMR_TRIPLET in = segment(memory.in, MAX_MESSAGE);

	MUST(dat_ep_post_recv(endpoint, 1, &in, (DAT_DTO_COOKIE){ 0 }, DAT_COMPLETION_DEFAULT_FLAG));
}

/* Each endpoint has queues of its own, so that it sees no flush of the one before. */
static void new_endpoint(int datagrams)
{
	DAT_EP_ATTR attr = {
		.service_type = datagrams ? (DAT_SERVICE_TYPE)DAT_IB_SERVICE_TYPE_UD : DAT_SERVICE_TYPE_RC,
		.max_message_size = datagrams ? 256 : MAX_MESSAGE,
		.max_recv_dtos = QUEUE, .max_request_dtos = QUEUE,
		.max_recv_iov = 1, .max_request_iov = 1,
	};

	datagram_peer.ah = NULL;
	if (endpoint) {
		MUST(dat_ep_free(endpoint));
		MUST(dat_evd_free(sends));
		MUST(dat_evd_free(receives));
	}
	MUST(dat_evd_create(adapter, QUEUE, NULL, DAT_EVD_DTO_FLAG, &sends));
	MUST(dat_evd_create(adapter, QUEUE, NULL, DAT_EVD_DTO_FLAG, &receives));
	MUST(dat_ep_create(adapter, zone, receives, sends, connections, &attr, &endpoint));
	post_receive();
}

static void await_request(void)
{
	DAT_EVENT event = next_event(requests);
	int datagrams = (int)event.event_number == DAT_IB_UD_CONNECTION_REQUEST_EVENT;
	DAT_CR_PARAM param;

	request = event.event_data.cr_arrival_event_data.cr_handle;
	MUST(dat_cr_query(request, DAT_CR_FIELD_ALL, &param));
	print_bytes(datagrams ? "ud" : "rc", param.private_data, param.private_data_size);
}

static void start_connecting(void)
{
	struct sockaddr_in to = { .sin_family = AF_INET };
	int qualifier = atoi(word()), n;

	if (inet_pton(AF_INET, word(), &to.sin_addr) != 1)
		fail("connect", "no IPv4 address");
	n = take_bytes();
	MUST(dat_ep_connect(endpoint, (DAT_IA_ADDRESS_PTR)&to, qualifier, DAT_TIMEOUT_INFINITE,
			    n, memory.out, DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));
}

static const char *event_name(int number)
{
	switch (number) {
	case DAT_CONNECTION_EVENT_ESTABLISHED: return "established";
	case DAT_CONNECTION_EVENT_PEER_REJECTED: return "rejected";
	case DAT_CONNECTION_EVENT_NON_PEER_REJECTED: return "refused";
	case DAT_CONNECTION_EVENT_DISCONNECTED: return "disconnected";
	case DAT_CONNECTION_EVENT_BROKEN: return "broken";
	case DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED: return "ud-established";
	case DAT_IB_UD_CONNECTION_REJECT_EVENT: return "ud-rejected";
	case DAT_IB_UD_CONNECTION_ERROR_EVENT: return "ud-error";
	default: return "other";
	}
}

static void await_event(void)
{
	DAT_EVENT event = next_event(connections);
	DAT_CONNECTION_EVENT_DATA *data = &event.event_data.connect_event_data;

	if ((int)event.event_number == DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED)
		datagram_peer = ((DAT_IB_EXTENSION_EVENT_DATA *)event.event_extension_data)->remote_ah;
	print_bytes(event_name(event.event_number), data->private_data, data->private_data ? data->private_data_size : 0);
}

/* Sends the first n bytes of memory.out, and returns 0 if the connection ended first. */
static int send_message(int n)
{
	DAT_LMR_TRIPLET out = segment(memory.out, n);
	DAT_DTO_COOKIE cookie = { 0 };

	if (datagram_peer.ah)
		MUST(dat_ib_post_send_ud(endpoint, 1, &out, &datagram_peer, cookie, DAT_COMPLETION_DEFAULT_FLAG));
	else
		MUST(dat_ep_post_send(endpoint, 1, &out, cookie, DAT_COMPLETION_DEFAULT_FLAG));
	return next_event(sends).event_data.dto_completion_event_data.status == DAT_DTO_SUCCESS;
}

/* Moves the next message to memory.out and returns its length, or -1 if the connection ended. */
static int receive_message(void)
{
	DAT_DTO_COMPLETION_EVENT_DATA done = next_event(receives).event_data.dto_completion_event_data;

	if (done.status != DAT_DTO_SUCCESS)
		return -1;
	memcpy(memory.out, memory.in, done.transfered_length);
	post_receive();
	return done.transfered_length;
}

static void run(const char *command)
{
	DAT_PSP_HANDLE listener;
	int n, count = 0;

	if (!strcmp(command, "rc") || !strcmp(command, "ud")) {
		new_endpoint(*command == 'u');
	} else if (!strcmp(command, "listen")) {
		MUST(dat_psp_create(adapter, atoi(word()), requests, DAT_PSP_CONSUMER_FLAG, &listener));
	} else if (!strcmp(command, "request")) {
		await_request();
	} else if (!strcmp(command, "accept")) {
		MUST(dat_cr_accept(request, endpoint, take_bytes(), memory.out));
	} else if (!strcmp(command, "reject")) {
		MUST(dat_cr_reject(request, take_bytes(), memory.out));
	} else if (!strcmp(command, "connect")) {
		start_connecting();
	} else if (!strcmp(command, "disconnect")) {
		MUST(dat_ep_disconnect(endpoint, DAT_CLOSE_DEFAULT));
	} else if (!strcmp(command, "event")) {
		await_event();
	} else if (!strcmp(command, "send")) {
		if (!send_message(take_bytes()))
			fail(command, "the connection ended");
	} else if (!strcmp(command, "receive")) {
		if ((n = receive_message()) < 0)
			fail(command, "the connection ended");
		print_bytes("message", memory.out, n);
	} else if (!strcmp(command, "echo")) {
		while ((n = receive_message()) >= 0) {
			count++;
			if (!send_message(n))
				break;
		}
		fprintf(answers, "%d", count);
	} else {
		fail(command, "no such command");
	}
}

int main(int argc, char **argv)
{
	static char line[2 * MAX_MESSAGE + 64];

	if (argc != 2)
		fail("usage", "datpeer PROVIDER");
	/* The library logs to standard output, which joins standard error. */
	answers = fdopen(dup(STDOUT_FILENO), "w");
	if (!answers || dup2(STDERR_FILENO, STDOUT_FILENO) < 0)
		fail("standard output", "cannot be moved");
	setvbuf(stdout, NULL, _IOLBF, 0);
	open_adapter(argv[1]);
	while (fgets(line, sizeof line, stdin)) {
		const char *command = strtok(line, " \n");

		run(command ? command : "");
		fputc('\n', answers);
		fflush(answers);
	}
	return 0;
}
