//go:build ibverbs && cgo && linux

#define _GNU_SOURCE
#include "library.h"

#include <dlfcn.h>
#include <string.h>

#define STAND_IN(result, name, parameters, arguments) \
	static result(*real_##name) parameters; \
	result(name) parameters { return real_##name arguments; }
RR_FUNCTIONS(STAND_IN)

static char *failure(void) {
	const char *text = dlerror();
	return strdup(text ? text : "a function is missing");
}

// Looking in the global scope finds what linking would have, so LD_PRELOAD works.
#define FIND(result, name, parameters, arguments) \
	if (!(real_##name = dlsym(RTLD_DEFAULT, #name))) \
		return failure();

char *rr_load(void) {
	if (!dlopen("libibverbs.so.1", RTLD_NOW | RTLD_GLOBAL) || !dlopen("librdmacm.so.1", RTLD_NOW | RTLD_GLOBAL))
		return failure();
	RR_FUNCTIONS(FIND)
	return NULL;
}
