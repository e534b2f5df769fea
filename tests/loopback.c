/* Orthanc and storescp listen on every interface and have no option against it. Preloaded, this keeps them on loopback. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netinet/in.h>

int bind(int socket, __CONST_SOCKADDR_ARG address, socklen_t length) {
    int (*next)(int, const void *, socklen_t) = dlsym(RTLD_NEXT, "bind");
    if (address.__sockaddr__->sa_family != AF_INET)
        return next(socket, address.__sockaddr__, length);
    struct sockaddr_in local = *address.__sockaddr_in__;
    local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return next(socket, &local, length);
}
