{
  global: PyInit__engine; __cxa_guard_*;
  local: *;
};
