#include "schedule/passing.h"

void passing_list(passing *self, sequence *small) {
    small->may_pass = true;
    small->small_before = self->last;
    small->small_after = NULL;
    *(self->last ? &self->last->small_after : &self->first) = small;
    self->last = small;
}

void passing_unlist(passing *self, sequence *small) {
    if (!small->may_pass)
        return;
    sequence *before = small->small_before, *after = small->small_after;
    *(before ? &before->small_after : &self->first) = after;
    *(after ? &after->small_before : &self->last) = before;
    small->may_pass = false;
}
