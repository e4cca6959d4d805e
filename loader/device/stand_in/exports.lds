{
  global: cu*; RestartStandIn;
  local: *;
};
