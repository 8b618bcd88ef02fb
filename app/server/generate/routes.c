#include "app/server/http.h"

const route generation_routes[] = {{0}};
